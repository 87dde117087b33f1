"""Checks of the scheduler and of its plugins."""
