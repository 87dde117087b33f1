"""What each synchronisation primitive orders."""
