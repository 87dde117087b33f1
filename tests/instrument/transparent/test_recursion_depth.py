"""A function recurses as deep as the same source does when nothing has rewritten it."""

import copy
import inspect
import sys
from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace

import pytest


def through_property(count):
    class Node:
        @property
        def below(self):
            count()
            return self.below

    return Node().below


def through_item(count):
    class Row(list):
        def __getitem__(self, index):
            count()
            return self[index]

    return Row()[0]


def through_missing(count):
    class Memo(dict):
        def __missing__(self, key):
            count()
            return self[key + 1]

    return Memo()[0]


def through_factory(count):
    table = defaultdict(lambda: count() or table[0])
    return table[0]


def through_method(count):
    class Table(dict):
        def get(self, key):
            count()
            return super().get(key) or self.get(key)

    return Table().get(0)


def through_fallback(count):
    class Lazy:
        def __getattr__(self, name):
            count()
            return getattr(self, name)

    return Lazy().anything


def through_sum(count):
    def size(children):
        count()
        return sum(size(children) for _ in children)

    return size([0])


def through_sort(count):
    def rank(item):
        count()
        return sorted([item], key=rank)

    return rank(0)


def through_deepcopy(count):
    class Node:
        def __deepcopy__(self, memo):
            count()
            return copy.deepcopy(self, memo)

    return copy.deepcopy(Node())


def through_callback(count):
    holder = SimpleNamespace(callback=lambda: count() or holder.callback())
    return holder.callback()


def depth_of(function):
    """The last of several runs: the interpreter needs less stack once it has warmed up."""
    for _ in range(3):
        calls = []
        with pytest.raises(RecursionError):
            function(lambda calls=calls: calls.append(0))
    return len(calls)


@pytest.mark.parametrize("function", [each for name, each in globals().items() if "through_" in name])
def test_depth(function):
    untouched = dict(globals())
    exec(inspect.getsource(function), untouched)
    assert depth_of(function) >= depth_of(untouched[function.__name__]) - 5


class Link:
    pass


class Row(list):
    pass


def linked(inner):
    link = Link()
    link.inner = inner
    return link


def closed_over(inner):
    def swap(new):
        nonlocal inner
        inner = new

    swap(inner)
    return swap


def holding(make):
    def wrap(inner):
        outer = make()
        add(outer, inner)
        return outer

    return wrap


def add(container, item):
    if isinstance(container, dict):
        container[0] = item
    else:
        container.append(item)


@pytest.mark.parametrize("wrap", [linked, closed_over, *map(holding, (list, Row, dict, OrderedDict))])
def test_a_long_chain_is_freed_without_overflowing_the_stack(wrap):
    freed = deque()

    class Last:
        def __del__(self):
            freed.append(sys.is_finalizing())

    chain = Last()
    for _ in range(60_000):
        chain = wrap(chain)
    del chain
    assert list(freed) == [False]
