"""Instruments functions that exist already, by giving them new code. Running frames keep the old."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from types import CodeType, FunctionType

from racecheck.instrument.compiling import Dialect, code_pairs
from racecheck.shadow import _core

_replaced: dict[int, CodeType] = {}
"""Without the GIL, a suspended greenlet's frames do not keep their code from the collector."""


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def _by_name(module: CodeType) -> dict[tuple[str, int], list[CodeType]]:
    found = defaultdict(list)
    for code in nested_code(module):
        found[code.co_qualname, code.co_firstlineno].append(code)
    return found


def replacements(path: str, dialect: Dialect, filename: str | None = None) -> dict[CodeType, CodeType]:
    """From each plain function's code to its instrumented twin.

    Code objects are equal by content, so a function whose file has changed since finds no twin.
    """
    plain, hooked = map(_by_name, code_pairs(path, dialect, filename or path))
    return {
        old: new
        for name, olds in plain.items()
        if len(olds) == len(hooked[name])
        for old, new in zip(olds, hooked[name], strict=True)
        if old.co_freevars == new.co_freevars
    }


def swap_code(function: FunctionType, twins: dict[CodeType, CodeType]) -> bool:
    twin = twins.get(function.__code__)
    if twin:
        _replaced[id(function.__code__)] = function.__code__
        function.__code__ = twin
    return twin is not None


def restore_code(function: FunctionType, twins: dict[CodeType, CodeType]) -> bool:
    """The reverse of `swap_code`. No two sites are equal, so a twin is known by its instructions."""
    identity = attrgetter("co_qualname", "co_firstlineno", "co_names", "co_code")
    plain = next((old for old, new in twins.items() if identity(new) == identity(function.__code__)), None)
    if plain:
        function.__code__ = plain
    return plain is not None


def plain_functions(files: dict[int, str]) -> list[FunctionType]:
    """The functions still to be instrumented. `files` is keyed by the id of each module's globals."""
    return [
        each
        for each in gc.get_objects()
        if type(each) is FunctionType
        and (file := files.get(id(each.__globals__)))
        and (each.__code__.co_filename == file or each.__code__.co_filename.startswith("<frozen "))
        and not _core.code_mark(each.__code__)
        and each.__code__.co_name != "<module>"  # what the interpreter makes to run a module's body
    ]
