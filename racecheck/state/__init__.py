"""Checks of shared state: `check_state` and Hypothesis machines."""
