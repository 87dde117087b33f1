"""Tools that compile the user's code themselves: import hooks that transform it, and Numba."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import cache
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import Any

from racecheck.instrument.compiling import compile_tree, link
from racecheck.shadow import _core
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

_compiled: dict[str, list[tuple[object, Any]]] = {}  # the code and its source, for each file being loaded


def _note(code: object, *args: Any, **keywords: Any) -> None:
    if isinstance(code, CodeType) and code.co_filename in _compiled:
        _compiled[code.co_filename].append((code, args[0] if args else keywords["source"]))


@cache
def _listen_to_compile() -> None:
    _core.intercept(compile, _core.around(_core.intercept(compile, None), None, _note, True))


def instrument_transformed(loader: SourceFileLoader, path: str) -> CodeType | None:
    """Lets the loader transform the source, and instruments what it gave to `compile`."""
    _listen_to_compile()
    seen = _compiled.setdefault(path, [])
    try:
        result = loader.source_to_code(loader.get_data(path), path)
    finally:
        _compiled.pop(path, None)
    for code, source in seen:
        if code is result:
            tree = source if isinstance(source, ast.Module) else ast.parse(source, path)
            return link(*compile_tree(tree, path), path)
    return None


def spare_numba(bytecode: Any, restore: Callable[[FunctionType], None]) -> None:
    """Numba translates bytecode, and knows no hooks. `bytecode` is its module of that name."""

    def before(function: object = None, *_: object) -> None:
        if isinstance(function, FunctionType) and _core.code_mark(function.__code__):
            restore(function)

    if hasattr(bytecode, "get_code_object"):
        bytecode.get_code_object = _core.around(bytecode.get_code_object, before, None, True)
