"""The scheduler itself: its cycles, event handlers and life cycle."""
