"""Plugin names, for CrossHair. The code only compares them, so integers stand in: they make fewer paths."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


def plain(names: Iterable[Any]) -> list[Any]:
    """A real list of the same symbols. Each look into a symbolic list asks the solver about its length."""
    return [name for name in names]  # noqa: C416 (`list` would give another symbolic list)


def distinct(names: list[int]) -> bool:
    held = plain(names)
    return all(name not in held[:index] for index, name in enumerate(held))


def has_each_once(order: list[int], explicit: list[int], multi_point: list[int]) -> bool:
    enabled = plain(explicit) + plain(multi_point)
    return all(order.count(name) == 1 for name in enabled) and all(name in enabled for name in order)


def stated_order(explicit: list[int], multi_point: list[int]) -> list[int]:
    own, inherited = plain(explicit), plain(multi_point)
    return [
        *(name for name in own if name in inherited),
        *(name for name in inherited if name not in own),
        *(name for name in own if name not in inherited),
    ]
