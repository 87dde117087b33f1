"""Predicts the races and deadlocks that another order of one run's critical sections would show."""
