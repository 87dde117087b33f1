"""Kubernetes quantities: `250m`, `1.5Gi`, `129e6`."""

from __future__ import annotations

import math
import re
from fractions import Fraction
from functools import lru_cache

MAX_INT64 = 2**63 - 1
_QUANTITY = re.compile(
    r"([+-]?(?:\d{1,40}\.?\d{0,40}|\.\d{1,40}))(?:[eE]([+-]?\d{1,3})|([a-zA-Z]*))", re.ASCII
)
_SUFFIXES = {
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate([*"num", "", *"kMGTPE"], -3)},
    **{f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", 1)},
}


@lru_cache(maxsize=4096)
def parse_quantity(text: str) -> int:
    """The quantity in thousandths, rounded up as the API server does."""
    match = _QUANTITY.fullmatch(text.strip())
    if not match or (match[3] or "") not in _SUFFIXES:
        raise ValueError("is not a quantity; write it like 2, 0.5, 250m, 128Mi, 1G or 1e6")
    amount = Fraction(match[1]) * (Fraction(10) ** int(match[2]) if match[2] else _SUFFIXES[match[3]])
    if amount < 0:
        raise ValueError("must not be negative")
    if amount > MAX_INT64:
        raise ValueError("does not fit in 64 bits")
    return math.ceil(amount * 1000)


def whole_units(thousandths: int) -> int:
    """Rounds up, like `Quantity.Value`."""
    return -(-thousandths // 1000)
