"""Score arithmetic that several plugins share."""

from __future__ import annotations

import math
from collections.abc import Sequence

from refsched.framework.interfaces import MAX_NODE_SCORE, NodeScore


def divide(numerator: int, denominator: int) -> int:
    """Go's integer division, which truncates toward zero."""
    quotient = abs(numerator) // abs(denominator)
    return quotient if (numerator < 0) == (denominator < 0) else -quotient


def round_half_up(number: float) -> int:
    """Go's `math.Round`, for a number that is not negative."""
    whole = math.floor(number)
    return whole + (number - whole >= 0.5)


def normalized(scores: list[int], reverse: bool = False) -> list[int]:
    """Scales scores that are not negative so that the highest is 100, or with `reverse`, 0."""
    highest = max(scores, default=0)
    scaled = [MAX_NODE_SCORE * score // highest if highest else 0 for score in scores]
    return [MAX_NODE_SCORE - score for score in scaled] if reverse else scaled


def set_scores(scores: Sequence[NodeScore], values: Sequence[int]) -> None:
    for each, value in zip(scores, values, strict=True):
        each.score = value


def default_normalize_score(scores: Sequence[NodeScore], reverse: bool = False) -> None:
    set_scores(scores, normalized([each.score for each in scores], reverse))
