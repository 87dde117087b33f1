"""What the z3 models share."""

from __future__ import annotations

from typing import Any

import z3

Term = Any  # z3 has no type annotations


def lesser(first: Term, second: Term) -> Term:
    return z3.If(first <= second, first, second)


def greater(first: Term, second: Term) -> Term:
    return z3.If(first >= second, first, second)


def evaluate(term: Term) -> int:
    """The value of a term without variables."""
    value = z3.simplify(term)
    if z3.is_bool(value):
        return bool(value)
    return int(value.as_signed_long() if z3.is_bv(value) else value.as_long())
