"""The `racecheck` command."""
