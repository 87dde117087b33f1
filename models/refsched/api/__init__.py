"""Kubernetes objects, as far as the scheduler reads them, and the reader of manifests."""
