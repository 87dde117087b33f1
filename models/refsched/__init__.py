"""A Python model of the Kubernetes scheduler, with its threads and locks."""
