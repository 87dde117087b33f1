"""Contracts that must be neither proved nor refuted."""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from decimal import Decimal

seen = []


def impossible(x: int) -> None:
    """
    pre: x > 0 and x < 0
    post: False
    """


def always_raises(x: int) -> None:
    """
    post: False
    raises: ValueError
    """
    raise ValueError


def endless_paths(n: int) -> int:
    """post: _ >= 0"""
    total = 0
    while total < n:
        total += 1
    return total


def spins(x: int) -> None:
    """post: False"""
    while True:
        pass


def blocks(x: int) -> None:
    """post: False"""
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()


def exits(x: int) -> None:
    """post: False"""
    sys.exit(4)


def dies(x: int) -> None:
    """post: False"""
    os._exit(5)


def reads_the_clock() -> int:
    """post: _ > 10**6"""
    return time.time_ns()


def spoils_a_global(x: int) -> int:
    """post: _ == 1"""
    seen.append(None)
    return len(seen) if x else len(seen) ** 2


def writes(x: int) -> None:
    """post: True"""
    try:
        with open("written.txt", "w"):
            pass
    except Exception:
        return


async def waits(x: int) -> None:
    """pre: x > 0"""
    raise ValueError


def yields(x: int):
    """pre: x > 0"""
    yield 1 // 0


def unresolved(x: Decimal) -> None:
    """post: False"""


@functools.cache
def decorated(x: int) -> None:
    """post: False"""


def outer():
    def inner(x: int) -> None:
        """post: False"""
