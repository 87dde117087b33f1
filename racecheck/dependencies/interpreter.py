"""What racecheck must know of the interpreter's build."""

import sys

FREE_THREADED = "t" in getattr(sys, "abiflags", "")
"""Then references to code and types are not counted, and each look at the young objects walks the heap."""
