"""Contracts that have an answer."""

import abc
from collections.abc import Callable

print("a module may print as it is imported")


def doubles(x: int) -> int:
    """Twice as much.

    pre: 0 <= x
    post: __return__ >= x
    post: __return__ % 2 == 0
    """
    print("and as it runs")
    return 2 * x


def has_no_contract(x: int) -> int:
    """Post-processing: none."""
    return x


def needle(x: int) -> int:
    """post: _ != 7"""
    return x - 123456


def divides(x: int) -> int:
    """pre: x > -5"""
    return 10 // x


def may_raise(x: int) -> int:
    """
    post: _ >= 0
    raises: ValueError
    """
    if x < 0:
        raise ValueError(x)
    return x


def liar(x: int) -> int:
    """post[]: _ >= 0"""
    return -1 if x == 3 else 0


def trusts_liar(x: int) -> int:
    """post: _ >= 0"""
    return liar(x)


def appends(items: list[int]) -> None:
    """
    pre: len(items) == 0
    post[]: True
    """
    items.append(1)


def calls_back(f: Callable[[int], int]) -> int:
    """post: _ != 3"""
    return f(1)


def escapes(text: str) -> None:
    """pre: len(text) == 0"""
    raise ValueError("\x1b[2J")


class Account:
    """inv: self.balance >= 0"""

    def __init__(self, balance: int):
        self.balance = balance

    def deposit(self, amount: int):
        self.balance += abs(amount)

    def withdraw(self, amount: int):
        self.balance -= amount == 5


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self, side: int) -> int:
        """post: _ >= 0"""


class Line(Shape):
    def area(self, side: int) -> int:
        return -1 if side == 9 else 0
