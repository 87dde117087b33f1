"""Rewrites source so that every shared access calls a hook."""
