"""Finds the contracts in a module's source that CrossHair passes over without a word."""

from __future__ import annotations

import ast
import inspect
import re
import typing
from collections.abc import Collection, Iterator
from functools import reduce
from types import ModuleType

from racecheck.solve.verdicts import describe_error

CONTRACT_LINE = re.compile(r"\s*:?(pre|post|inv|raises)(\[[\w\s,.]*\])?:")
NOT_ASYNC = "CrossHair does not run the body of an async function"


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def passed_over(module: ModuleType, found: Collection[str]) -> Iterator[tuple[str, str]]:
    """The name of each function or class that states a contract and is not among `found`, and why."""
    try:
        tree = ast.parse(inspect.getsource(module))
    except (OSError, TypeError, SyntaxError):
        return
    for name, is_class in _stating_contracts(tree, ""):
        if is_class and not any(each.startswith(f"{name}.") for each in found):
            yield name, "CrossHair found no method of this class to hold its invariant against"
        elif not is_class and name not in found and (reason := _reason(module, name, found)):
            yield name, reason


def _stating_contracts(node: ast.AST, prefix: str) -> Iterator[tuple[str, bool]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            matches = map(CONTRACT_LINE.match, (ast.get_docstring(child) or "").splitlines())
            if any(match and match[1] != "raises" for match in matches):
                yield prefix + child.name, isinstance(child, ast.ClassDef)
            yield from _stating_contracts(child, f"{prefix}{child.name}.")
        else:
            yield from _stating_contracts(child, prefix)


def _reason(module: ModuleType, name: str, found: Collection[str]) -> str | None:
    try:
        function = reduce(getattr, name.split("."), module)
    except AttributeError:
        return "it is defined inside a function, or under a condition that is false"
    if is_async(function):
        return NOT_ASYNC
    owner, _, method = name.rpartition(".")
    if "." in owner:
        return "CrossHair does not look into nested classes"
    if owner and inspect.isabstract(getattr(module, owner)):
        heirs = getattr(module, owner).__subclasses__()
        is_inherited = any(f"{heir.__name__}.{method}" in found for heir in heirs)
        return None if is_inherited else "its class is abstract, and has no concrete subclass here"
    try:
        typing.get_type_hints(function)
    except NameError as error:
        return f"its annotations cannot be evaluated: {describe_error(error)}"
    except Exception:
        pass
    return "a decorator hides it from CrossHair, or a `# crosshair: off` comment turns it off"
