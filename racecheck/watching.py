"""`watch`: put an object under Go's rules."""

from typing import TypeVar

T = TypeVar("T")


def watch(obj: T, name: str | None = None, *, deep: bool = False) -> T:
    """Return `obj` itself, watched. Also decorates a class."""
    return obj
