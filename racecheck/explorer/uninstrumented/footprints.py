"""The mutable objects that code which takes no steps can reach from its operands.

A built-in looks inside an object of a Python class only through its special methods, which take steps of
their own or are watched. Any other C code may read every attribute.
"""

from __future__ import annotations

import gc
import re
from array import array
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, MappingView
from enum import Enum, IntEnum, auto
from functools import lru_cache, partial
from operator import attrgetter, itemgetter, methodcaller
from pathlib import PurePath
from types import (
    AsyncGeneratorType,
    BuiltinFunctionType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
    TracebackType,
    WrapperDescriptorType,
)
from typing import Any
from weakref import ProxyTypes, WeakKeyDictionary, WeakSet, WeakValueDictionary

from racecheck.explorer.trace.numbering import UNCHANGING_C_TYPES, namespace_of
from racecheck.primitives import answers_for, unchanging_types
from racecheck.primitives.arrays.steps import items_of
from racecheck.shadow import _core
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

MAX_OBJECTS = 1_000
CONTAINERS = (
    *(list, dict, set, deque, bytearray, array, SimpleNamespace, BaseException),
    # These take steps only when instrumented code calls them.
    *(UserDict, UserList, ChainMap, MappingView, WeakKeyDictionary, WeakValueDictionary, WeakSet),
)
UNCHANGING = (
    *(int, float, complex, str, bytes, range, slice, type(None), Enum, PurePath),
    *(MethodDescriptorType, WrapperDescriptorType, FrameType, TracebackType),
    *(GeneratorType, CoroutineType, AsyncGeneratorType),  # Their own code says what they touch.
)
_COMMONEST = frozenset({list, dict, set})
ATOMS = frozenset({int, float, str, bytes, bool, type(None)})
_VIEWS = (MappingProxyType, memoryview, *map(type, (vars().keys(), vars().values(), vars().items())))
C_METHODS = (BuiltinFunctionType, MethodWrapperType)
_CALLERS = (*C_METHODS, MethodType, partial, itemgetter, attrgetter, methodcaller)
_IMMUTABLE_TYPE = 1 << 8
_BUILT_IN = {
    *("builtins", "itertools", "math", "collections", "_collections", "functools", "_functools", "array"),
    *("_heapq", "_bisect", "types", "weakref", "_weakref", "_contextvars", "_operator"),
    *("_io", "_csv", "_struct", "_json"),
}
_NAMES_AN_ATTRIBUTE = re.compile(r"\{[^{}:]*\.")


class Depth(IntEnum):
    OPERANDS = auto()
    """The operands, and the containers behind those that are views or iterators."""
    CONTAINERS = auto()
    """Also the containers inside those."""
    OBJECTS = auto()
    """Also the attributes of the objects that are met, but not of objects in those attributes."""
    EVERYTHING = auto()


class Sort(IntEnum):
    """`core.h` has the same numbers."""

    UNCHANGING = 0
    TUPLE = auto()
    CONTAINER = auto()
    VIEW = auto()
    ITERATOR = auto()
    CALLER = auto()
    PROXY = auto()
    INSTANCE = auto()
    OPAQUE = auto()
    NAMESPACE = auto()
    """A class, a module or a function. Only a call that may look at everything reads its attributes."""


_SHALLOW_READERS = (
    list,
    tuple,
    set,
    frozenset,
    deque,
    iter,
    next,
    callable,
    enumerate,
    zip,
    reversed,
    map,
    filter,
)
_DEEP_READERS = (dict, str, repr, bool, sum, any, all, hash, format)
READING_BUILTINS: dict[object, bool] = dict.fromkeys(_SHALLOW_READERS, False) | dict.fromkeys(
    (*_DEEP_READERS, min, max, sorted, str.join, bytes.join), True
)
"""Those that the access filter takes only to read, and whether each looks into nested containers."""
READERS = {
    **dict.fromkeys(map(id, _SHALLOW_READERS), Depth.OPERANDS),
    **dict.fromkeys(map(id, _DEEP_READERS), Depth.CONTAINERS),
}
"""By id, the commonest built-ins. They change no container themselves."""
_REFLECTION = {*map(id, (dir, vars, getattr, hasattr, setattr, delattr))}


def is_in_c(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or type(vars(kind).get("__new__")) is BuiltinFunctionType


class Footprints:
    """Objects of the `modelled` types are left to their primitives."""

    def __init__(self, modelled: tuple[type, ...]) -> None:
        self.modelled = modelled
        self._cache = lru_cache(4096)(self._sort_of)
        self.sort_of: Callable[[type], Sort] = self._cache

    def forget(self) -> None:
        """Each search has its own primitives for the libraries that it meets."""
        self._cache.cache_clear()

    def _sort_of(self, kind: type) -> Sort:
        if kind is object:
            return Sort.UNCHANGING
        if issubclass(kind, (type, ModuleType, FunctionType)):
            return Sort.NAMESPACE
        if issubclass(
            kind, (*UNCHANGING, *UNCHANGING_C_TYPES, *self.modelled, *unchanging_types)
        ) or answers_for(kind.__module__, kind.__qualname__):
            return Sort.UNCHANGING
        if any(f"{base.__module__}.{base.__name__}" == "numpy.ndarray" for base in kind.__mro__):
            return Sort.CONTAINER
        for sort, bases in (
            (Sort.VIEW, _VIEWS),
            (Sort.CONTAINER, CONTAINERS),
            (Sort.TUPLE, (tuple, frozenset)),
            (Sort.CALLER, _CALLERS),
            (Sort.PROXY, ProxyTypes),
        ):
            if any(base is each for base in kind.__mro__ for each in bases):  # An ABC would ask its hooks.
                return sort
        base = next(each for each in kind.__mro__ if is_in_c(each))
        if base is object:
            return Sort.INSTANCE
        return Sort.ITERATOR if hasattr(base, "__next__") else Sort.OPAQUE

    def reach(self, operands: Iterable[Any], depth: Depth) -> list[tuple[Any, Sort]] | None:
        """Breadth first. None if there are too many."""
        found: list[tuple[Any, Sort]] = []
        seen: set[int] = set()
        pending = [(each, False) for each in operands]
        for target, in_attribute in pending:
            sort = self.sort_of(type(target))
            if (
                sort is Sort.CONTAINER
                and type(target) not in _COMMONEST
                and (owner := behind(target)) is not target
            ):  # a view of an array
                pending.append((owner, in_attribute))
                continue
            if sort is Sort.UNCHANGING or id(target) in seen:
                continue
            if sort is Sort.NAMESPACE:
                if (
                    depth is Depth.EVERYTHING
                    and not in_attribute
                    and (names := _names_in(target)) is not None
                ):
                    seen.add(id(target))
                    found.append((names, sort))
                continue
            if sort is Sort.INSTANCE and depth < (Depth.EVERYTHING if in_attribute else Depth.OBJECTS):
                continue
            seen.add(id(target))
            if len(seen) > MAX_OBJECTS:
                return None
            if sort is Sort.CALLER:
                if type(target) is MethodType and type(target.__func__) is FunctionType:
                    continue
                if (wanted := depth_of(target, None)) > depth:
                    return self.reach(operands, wanted)
                found.append((target, sort))
            elif sort not in (Sort.TUPLE, Sort.VIEW):
                found.append((target, sort))
                namespace_of(target)  # Until it is asked for, an object keeps its attributes in no dict.
            if (
                depth is Depth.OPERANDS
                and sort in (Sort.CONTAINER, Sort.TUPLE)
                and not _holds_iterators(target)
            ):
                continue
            parts = (
                [behind(target)]
                if sort is Sort.PROXY or type(target) is memoryview
                else gc.get_referents(target)
            )
            if not ATOMS.issuperset(map(type, parts)):
                if sort is Sort.OPAQUE or (sort is Sort.ITERATOR and hasattr(type(target), "fileno")):
                    parts = [
                        each for each in parts if self.sort_of(type(each)) in (Sort.CONTAINER, Sort.CALLER)
                    ]
                elif sort is Sort.CALLER:  # A C function's own module is no operand.
                    parts = [each for each in parts if type(each) is not ModuleType]
                in_attribute |= sort is Sort.INSTANCE
                pending += [(each, in_attribute) for each in parts if type(each) not in ATOMS]
        return found


def behind(target: Any) -> Any:
    """The object that a weak proxy or a view of a buffer shows, or else `target` itself."""
    if (owner := _core.owner_of(target)) is not None:
        return owner
    return _core.referent(target) if type(target) in ProxyTypes else target


def _names_in(namespace: Any) -> object:
    """What an access to one of its attributes is a step on, if those can change."""
    if issubclass(type(namespace), type):
        return None if namespace.__flags__ & _IMMUTABLE_TYPE else namespace
    return namespace_of(namespace) if issubclass(type(namespace), ModuleType) else namespace


def _holds_iterators(target: Any) -> bool:
    """As the tuple does in which `map` and `zip` keep theirs."""
    return type(target) is tuple and bool(target) and hasattr(type(target[0]), "__next__")


def _is_built_in(function: Any, receiver: object) -> bool:
    if type(function) in C_METHODS:
        receiver = function.__self__
    if issubclass(type(function), type):
        module = next(each for each in function.__mro__ if is_in_c(each)).__module__
    elif type(receiver) is ModuleType:
        module = receiver.__name__
    elif receiver is not None or type(function) in (MethodDescriptorType, WrapperDescriptorType):
        kind = receiver if type(function) in C_METHODS else getattr(function, "__objclass__", receiver)
        return _is_built_in(kind if issubclass(type(kind), type) else type(kind), None)
    else:
        return type(function) in (partial, itemgetter, BuiltinFunctionType)
    return module in _BUILT_IN


def depth_of(function: Any, receiver: object) -> Depth:
    """How far a C function may look. `receiver` is its `self`, if it is unbound."""
    if id(function) in READERS:
        return READERS[id(function)]
    owner = function.__self__ if type(function) in C_METHODS else receiver
    if (
        id(function) in _REFLECTION
        or type(owner) is MemberDescriptorType
        or (type(owner) is str and _NAMES_AN_ATTRIBUTE.search(owner))
    ):
        return Depth.EVERYTHING
    return Depth.CONTAINERS if _is_built_in(function, receiver) else Depth.EVERYTHING


def snapshot(target: Any) -> object:
    """Equal before and after a call that did not change the object. It keeps nothing alive."""
    kind = type(target)
    if issubclass(kind, (bytearray, array)):
        with memoryview(target) as view:
            return view.tobytes()
    if kind not in _COMMONEST and _core.owner_of(target) is not None:
        return items_of(target)
    keys: Iterable[object] = OrderedDict.keys(target) if issubclass(kind, OrderedDict) else ()
    keys = dict.keys(target) if kind is dict else keys
    return [*map(id, gc.get_referents(target)), *map(id, keys)]
