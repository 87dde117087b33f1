"""`check_plugin`: runs a plugin in the scheduler, through every overlap that the framework allows."""
