"""Ways to choose which thread goes next. `base.Strategy` is the whole interface."""
