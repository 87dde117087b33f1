"""The standard library's pure-Python containers, whose accesses count when checked code calls them."""

from __future__ import annotations

import ast
import os
from collections.abc import Callable
from importlib import import_module
from types import FunctionType

from racecheck.instrument.compiling import Dialect
from racecheck.instrument.retrofit import replacements, swap_code

CLASSES = {
    "collections": ("Counter", "ChainMap", "UserDict", "UserList"),
    "_collections_abc": (
        *("Mapping", "MutableMapping", "KeysView", "ItemsView", "ValuesView"),
        *("Sequence", "MutableSequence", "MutableSet"),
    ),
    "weakref": ("WeakKeyDictionary", "WeakValueDictionary"),
    "_weakrefset": ("WeakSet",),
}
# The callbacks that `__init__` makes run on whichever thread drops an object, and are safe to.
HOUSEKEEPING = {"__init__", "_commit_removals"}


def _prune(tree: ast.Module, source: bytes, path: str) -> None:
    wanted = {name for names in CLASSES.values() for name in names}
    # The compiler treats a call on an imported name specially, so the imports stay.
    statements = [each for node in tree.body for each in (node.body if isinstance(node, ast.Try) else [node])]
    imports = [node for node in statements if isinstance(node, (ast.Import, ast.ImportFrom))]
    tree.body = [
        *imports,
        *(node for node in tree.body if isinstance(node, ast.ClassDef) and node.name in wanted),
    ]


def instrument_containers(is_selected: Callable[[str, str], bool]) -> dict[str, str]:
    """A module that is selected is instrumented whole instead. Returns the reason for each that failed."""
    failed = {}
    for name, classes in CLASSES.items():
        module = import_module(name)
        methods = [
            method
            for owner in classes
            for attribute, method in vars(getattr(module, owner)).items()
            if isinstance(method, FunctionType) and attribute not in HOUSEKEEPING
        ]
        path = module.__file__ or os.path.join(os.path.dirname(os.__file__), f"{name}.py")
        if is_selected(name, path):
            continue
        try:
            twins = replacements(
                path, Dialect(repr(CLASSES), _prune, borrowed=True), methods[0].__code__.co_filename
            )
        except OSError as error:
            failed[name] = f"its source cannot be read: {error.strerror}"
            continue
        own = [method for method in dict.fromkeys(methods) if method.__globals__ is vars(module)]
        if missed := [method.__qualname__ for method in own if not swap_code(method, twins)]:
            failed[name] = f"{', '.join(missed)} differ from their source"
    return failed
