"""KubeSchedulerConfiguration v1: reading, defaults, and the expansion of MultiPoint."""
