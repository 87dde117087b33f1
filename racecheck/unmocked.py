"""The built-in names as they were at start-up, for code that runs in the middle of someone's test.

A module that imports `__builtins__` from here before it defines anything is not disturbed by a mock
of `len` or `isinstance`, and adds no calls to it.
"""

import builtins
from typing import Any, cast

__all__ = ["__builtins__"]
__builtins__ = cast(Any, dict(vars(builtins)))
