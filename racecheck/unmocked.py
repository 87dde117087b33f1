"""The built-in names as they were at start-up, for code that runs in the middle of someone's test."""

import builtins

_BUILTINS = dict(vars(builtins))


def keep_builtins(module_globals: dict[str, object]) -> None:
    """Functions that the module defines from here on neither call nor suffer from a mock of `len`."""
    module_globals["__builtins__"] = _BUILTINS
