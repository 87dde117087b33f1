"""Iteration in each form, against each way to change a container's size or order."""

import bisect
import collections
import copy
import itertools
import sys
import threading
import types
import weakref

import pytest
from running import in_turn


def relay(items):
    yield from items  # race


def step_by_hand(items):
    iterator = iter(items)  # race
    return next(iterator)  # race


LOOPS = {
    "enumerate": lambda items: [each for each in enumerate(items)],  # race
    "zip": lambda items: [each for each in zip("ab", items, strict=False)],  # race
    "reversed": lambda items: [each for each in reversed(items)],  # race
    "chain": lambda items: [each for each in itertools.chain([], items)],  # race
    "islice": lambda items: [each for each in itertools.islice(items, 1)],  # race
    "map": lambda items: list(map(lambda each: each, items)),  # race
    "filter": lambda items: list(filter(lambda each: each, items)),  # race
    "max": lambda items: max(items, key=lambda each: each),  # race
    "set": lambda items: {each for each in items},  # race
    "any": lambda items: any(each for each in items),  # race
    "deepcopy": lambda items: copy.deepcopy(items),  # race
    "yield from": lambda items: list(relay(items)),
    "next": step_by_hand,
}


@pytest.mark.parametrize("form", LOOPS)
def test_forms_of_loop(form, both_orders):
    items = {1: 1, 2: 2}
    both_orders(lambda: LOOPS[form](items), lambda: items.update({3: 3}))  # race


class Items(list):
    def add(self, item):
        super().append(item)  # race


class Token:
    pass


def extend_in_place(items):
    items += [3]  # race


def extend_attribute(items):
    types.SimpleNamespace(items=items).items += [3]  # race


def assign_slice(items):
    items[:] = [3]  # race


def through_bound_method(items):
    add = items.append
    add(3)  # race


KEPT = [Token(), Token()]
CHANGES = {
    "append": (lambda: [2, 1], lambda items: items.append(3)),  # race
    "sort": (lambda: [2, 1], lambda items: items.sort(key=lambda each: each)),  # race
    "reverse": (lambda: [2, 1], lambda items: items.reverse()),  # race
    "insort": (lambda: [1, 2], lambda items: bisect.insort(items, 0)),  # race
    "unbound": (lambda: [1], lambda items: list.append(items, 0)),  # race
    "+=": (lambda: [1], extend_in_place),
    "attribute +=": (lambda: [1], extend_attribute),
    "slice": (lambda: [1, 2], assign_slice),
    "bound": (lambda: [1], through_bound_method),
    "subclass": (lambda: Items([1]), lambda items: items.add(2)),
    "rotate": (lambda: collections.deque([1, 2]), lambda items: items.rotate()),  # race
    "move_to_end": (lambda: collections.OrderedDict(a=1, b=2), lambda items: items.move_to_end("a")),  # race
    "defaultdict": (lambda: collections.defaultdict(int, a=1), lambda items: items["b"]),  # race
    "setdefault": (lambda: {"a": 1}, lambda items: items.setdefault("b")),  # race
    "set update": (lambda: {1}, lambda items: items.update([2])),  # race
    "bytearray": (lambda: bytearray(1), lambda items: items.extend(b"a")),  # race
    "Counter": (lambda: collections.Counter("a"), lambda items: items.update("b")),  # race
    "UserDict": (lambda: collections.UserDict(a=1), lambda items: items.update(b=2)),  # race
    "UserList": (lambda: collections.UserList([1]), lambda items: items.append(2)),  # race
    "WeakSet": (lambda: weakref.WeakSet(KEPT[:1]), lambda items: items.add(KEPT[1])),  # race
    "WeakKeyDictionary": (
        lambda: weakref.WeakKeyDictionary({KEPT[0]: 1}),
        lambda items: items.update({KEPT[1]: 1}),  # race
    ),
    "WeakValueDictionary": (
        lambda: weakref.WeakValueDictionary(a=KEPT[0]),
        lambda items: items.update(b=KEPT[1]),  # race
    ),
}


# From Python 3.14 the weak containers loop over a copy.
@pytest.mark.parametrize(
    "change", [each for each in CHANGES if sys.version_info < (3, 14) or "Weak" not in each]
)
def test_kinds_of_change(change, both_orders):
    make, apply = CHANGES[change]
    items = make()
    both_orders(lambda: [each for each in items], lambda: apply(items))  # race


def test_read_only_proxy(both_orders):
    items = {1: 1}
    view = types.MappingProxyType(items)
    both_orders(lambda: [each for each in view], lambda: items.pop(1))  # race


def test_after_many_harmless_passes():
    items = [1, 2]

    def read():
        for _ in range(5):
            for _ in items:  # race
                pass

    in_turn(read, lambda: items.append(3))  # race


def test_loop_that_starts_the_first_thread():
    names, workers = ["a"], []
    for name in names:  # race
        if name == "a":
            workers.append(threading.Thread(target=lambda: names.append("b")))  # race
            workers[0].start()
    workers[0].join()
