"""The scheduler's view of nodes and their pods, and its snapshot."""
