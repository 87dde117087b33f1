"""What surrounds the scheduler: API server, informers, clock and threads."""
