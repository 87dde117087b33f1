"""The exceptions that racecheck raises."""


class UsageError(Exception):
    """A wrong call or bad input. The message names the cause; commands exit with status 2."""


class InternalError(Exception):
    """A fault of racecheck itself, never of the code under test; commands exit with status 3."""
