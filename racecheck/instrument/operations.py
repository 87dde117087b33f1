"""What the built-in containers' methods, and the functions that take containers, do to them."""

from __future__ import annotations

import bisect
import builtins
import collections
import copy
import functools
import heapq
import itertools
import json
import operator
import queue
import random
from array import array
from collections import OrderedDict, defaultdict, deque
from types import MappingProxyType
from typing import Any, NamedTuple

from racecheck.shadow import _core
from racecheck.shadow.effects import Effect

NONE = -1


class Operation(NamedTuple):
    """Arguments are counted from `self`. Without a subject, see `read_argument` in calls.c."""

    effect: Effect
    subject: int = 0
    key: int = NONE
    reads: tuple[int, ...] = ()


def keyed(effect: Effect) -> Operation:
    return Operation(effect, key=1)


def reading(effect: Effect, *arguments: int) -> Operation:
    return Operation(effect, NONE, reads=arguments)


CONTAINERS = (list, dict, set, deque, OrderedDict, defaultdict, bytearray, array)

METHODS = {
    "__getitem__": keyed(Effect.GET_OR_FILL),
    "get": keyed(Effect.GET),
    "__contains__": keyed(Effect.CONTAINS),
    "__setitem__": keyed(Effect.SET),
    "setdefault add": keyed(Effect.ADD),
    "__delitem__ pop": keyed(Effect.DELETE),
    "remove discard": keyed(Effect.REMOVE),
    "move_to_end": keyed(Effect.MOVE),
    "__len__": Operation(Effect.SIZE),
    "copy __copy__ index count tolist tobytes": Operation(Effect.READ_ALL),
    "decode hex find rfind startswith endswith split partition": Operation(Effect.READ_ALL),
    "union intersection difference symmetric_difference issubset issuperset isdisjoint": Operation(
        Effect.READ_ALL, reads=(1, 2, 3)
    ),
    "append": Operation(Effect.APPEND),
    "extend fromlist frombytes": Operation(Effect.APPEND, reads=(1,)),
    "popitem": Operation(Effect.POP),
    "update": Operation(Effect.MERGE, reads=(1,)),
    "insert appendleft popleft clear reverse rotate resize": Operation(Effect.REARRANGE),
    "extendleft difference_update intersection_update symmetric_difference_update": Operation(
        Effect.REARRANGE, reads=(1,)
    ),
    "sort": Operation(Effect.SORT),
}

FUNCTIONS: list[tuple[Any, str, Operation]] = [
    (builtins, "getattr hasattr", keyed(Effect.READ_ATTRIBUTE)),
    (builtins, "setattr", keyed(Effect.WRITE_ATTRIBUTE)),
    (builtins, "delattr", keyed(Effect.DELETE_ATTRIBUTE)),
    (object, "__getattribute__", keyed(Effect.READ_ATTRIBUTE)),
    (object, "__setattr__", keyed(Effect.WRITE_ATTRIBUTE)),
    (object, "__delattr__", keyed(Effect.DELETE_ATTRIBUTE)),
    (builtins, "len", Operation(Effect.SIZE)),
    (builtins, "bool list tuple set frozenset sorted sum any all bytes bytearray", reading(Effect.SIZE, 0)),
    (builtins, "dict str repr", reading(Effect.READ_ALL, 0)),
    (builtins, "min max", reading(Effect.POP, 0)),
    (builtins, "iter next", reading(Effect.ITERATE, 0)),
    (str, "join", reading(Effect.SIZE, 1)),
    (bytes, "join", reading(Effect.SIZE, 1)),
    (collections, "deque", reading(Effect.SIZE, 0)),
    (collections, "OrderedDict", reading(Effect.READ_ALL, 0)),
    (collections, "_count_elements", Operation(Effect.REARRANGE, reads=(1,))),
    (operator, "getitem", keyed(Effect.GET_OR_FILL)),
    (operator, "contains", keyed(Effect.CONTAINS)),
    (operator, "setitem", keyed(Effect.SET)),
    (operator, "delitem", keyed(Effect.DELETE)),
    (functools, "reduce", reading(Effect.ITERATE, 1)),
    (heapq, "heappush heappop heapify heapreplace heappushpop", Operation(Effect.REARRANGE)),
    (
        heapq,
        "heappush_max heappop_max heapify_max heapreplace_max heappushpop_max",
        Operation(Effect.REARRANGE),
    ),
    (heapq, "nsmallest nlargest", reading(Effect.ITERATE, 1)),
    (bisect, "insort_left insort_right", Operation(Effect.REARRANGE)),
    (bisect, "bisect_left bisect_right", reading(Effect.READ_ALL, 0)),
    (copy, "copy", reading(Effect.READ_ALL, 0)),
    (copy, "deepcopy", reading(Effect.ITERATE, 0)),
    (json, "dumps dump", reading(Effect.READ_ALL, 0)),
    (random.Random, "shuffle", Operation(Effect.REARRANGE, subject=1)),
    (random.Random, "choice choices sample", reading(Effect.READ_ALL, 1)),
]

ADAPTERS = (
    "accumulate batched chain compress cycle dropwhile filterfalse groupby islice pairwise starmap "
    "takewhile zip_longest"
)


def _view_types() -> tuple[type, ...]:
    mappings: list[dict[Any, Any]] = [{}, OrderedDict()]
    views = [view for each in mappings for view in (each.keys(), each.values(), each.items())]
    reversible: list[Any] = [[], deque(), bytearray(), array("b"), *views]
    iterators: list[Any] = [*map(iter, reversible), *map(reversed, reversible), iter(set())]
    samples: list[object] = [*views, *iterators, MappingProxyType({})]
    return tuple(dict.fromkeys(map(type, samples)))


def _describe(owner: Any, names: str, operation: Operation) -> None:
    effect, subject, key, reads = operation
    for name in names.split():
        if function := getattr(owner, name, None):
            _core.describe_operation(function, effect, subject, key, sum(1 << index for index in reads))


@functools.cache
def describe_operations() -> None:
    adapters = (
        enumerate,
        zip,
        map,
        filter,
        *filter(None, (getattr(itertools, name, None) for name in ADAPTERS.split())),
    )
    _core.describe_types((deque, bytearray, array), _view_types(), adapters, (queue.Queue, queue.LifoQueue))
    for container in CONTAINERS:
        for names, operation in METHODS.items():
            _describe(container, names, operation)
    for entry in FUNCTIONS:
        _describe(*entry)
