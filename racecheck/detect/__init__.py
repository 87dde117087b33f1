"""The race detector: starts the shadow core, and turns what it sees into findings."""
