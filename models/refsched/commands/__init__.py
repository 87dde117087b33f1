"""The subcommands that refsched adds to `racecheck`."""
