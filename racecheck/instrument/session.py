"""The process's one instrumenter: hooks imports, catches up on earlier ones, and keeps the account."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from racecheck.dependencies import pytest
from racecheck.dependencies.interpreter import FREE_THREADED
from racecheck.instrument import imports
from racecheck.instrument.borrowed import instrument_containers
from racecheck.instrument.compiling import PLAIN, Dialect, instrumented_code
from racecheck.instrument.operations import describe_operations
from racecheck.instrument.other_compilers import instrument_transformed, spare_numba
from racecheck.instrument.retrofit import nested_code, plain_functions, replacements, restore_code, swap_code
from racecheck.instrument.selection import Selection
from racecheck.shadow import _core
from racecheck.shadow.effects import Mark
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

COMPILED_ANEW = "another tool, such as a decorator, compiles it anew"


def _namespace(module: object) -> dict[str, Any]:
    # Not `getattr`, which would load a lazy module.
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _is_being_imported(name: str) -> bool:
    return getattr(_namespace(sys.modules.get(name)).get("__spec__"), "_initializing", False)


def _function_of(thing: Any) -> Any:
    while isinstance(thing, functools.partial):
        thing = thing.func
    return getattr(thing, "__func__", thing)


def _transforms(loader: SourceFileLoader) -> bool:
    return (
        type(loader).source_to_code is not SourceFileLoader.source_to_code
        or type(loader).get_data is not SourceFileLoader.get_data
    )


def _pytest_dialect(config: Any) -> Dialect:
    return Dialect(*pytest.assertion_rewriter(config))


def _dialect_of(namespace: dict[str, Any]) -> Dialect:
    config = pytest.rewriting_config(namespace)
    return _pytest_dialect(config) if config else PLAIN


class Instrumenter:
    def __init__(self) -> None:
        self.selection = Selection(Path.cwd())
        self.instrumented: dict[str, str] = {}
        self.failed: dict[str, str] = {}
        self.includes_standard_library = False
        self._hooked = False
        self._judged: set[str] = set()
        self._twins: dict[str, dict[CodeType, CodeType]] = {}  # by module
        self._importing: set[str] = set()
        self._counts_when_swapped: list[tuple[int, int]] = []

    def select(self, selection: Selection) -> None:
        selection.packages |= self.selection.packages
        self.selection = selection
        self._judged.clear()
        self.include()

    def include(self, *things: object) -> None:
        """Instrument the project's own code and the package of each function, class, module or name."""
        self._hook()
        for thing in map(_function_of, things):
            name = (
                thing
                if isinstance(thing, str)
                else _namespace(thing).get("__name__") or getattr(thing, "__module__", "")
            )
            package = (name or "").partition(".")[0]
            standard = package in sys.stdlib_module_names and not isinstance(thing, str)
            if package and package not in self.selection.packages and not standard:
                self.selection.packages.add(package)
                self._judged.clear()
        # The end of an import that began before the hook was set is not announced.
        imported = {name for name in self._importing if not _is_being_imported(name)}
        self._importing -= imported
        counts = self._count_references(sys._getframe(1))
        self._catch_up(
            stale=bool(imported)
            or bool(counts and (FREE_THREADED or counts != self._counts_when_swapped))
            or not all(map(self.is_instrumented, filter(_has_code, things)))
        )
        self._counts_when_swapped = self._count_references(sys._getframe(1))

    def is_instrumented(self, function: object) -> bool:
        return _has_code(function) and _core.code_mark(_function_of(function).__code__) == Mark.CHECKED

    def load(
        self, name: str, path: str, dialect: Dialect = PLAIN, transformer: SourceFileLoader | None = None
    ) -> CodeType | None:
        """The module's instrumented code, or None if it is to be loaded in the ordinary way."""
        try:
            if not self.selection.selects(name, path):
                return None
            code = (
                instrument_transformed(transformer, path) if transformer else instrumented_code(path, dialect)
            )
            if code is None:
                return None
        except Exception as error:  # The ordinary way raises it again, if it is the user's.
            self._judged.add(name)
            self.failed[name] = _explain(error)
            return None
        self.failed.pop(name, None)
        self._note(name, path)
        return code

    def _note(self, name: str, path: str) -> None:
        self.instrumented[name] = path
        self.includes_standard_library |= name.partition(".")[0] in sys.stdlib_module_names

    def account_for_other_loaders(self) -> None:
        """Name the modules that were loaded past the import hook, and the functions compiled anew."""
        self._catch_up(stale=False, late=True)
        loaded = self.instrumented.keys() - self._twins.keys()
        for name, function in self._plain_functions(loaded):
            code = function.__code__
            if code.co_names and not any(isinstance(each, _core.Site) for each in code.co_consts):
                self.failed.setdefault(f"{name}.{code.co_qualname}", COMPILED_ANEW)

    def _hook(self) -> None:
        if self._hooked:
            return
        self._hooked = True
        describe_operations()
        self.failed |= instrument_containers(self.selection.selects)
        imports.listen_to_imports()
        imports.after_import.append(self._finish_import)
        self._finish_import("numba.core.bytecode")
        ordinary: Callable[[SourceFileLoader, str], CodeType | None] = SourceFileLoader.get_code

        @functools.wraps(ordinary)
        def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
            transformer = loader if _transforms(loader) else None
            is_its_own = fullname in (None, loader.name)  # For another module's name, a loader raises.
            if is_its_own and (code := self.load(loader.name, str(loader.path), PLAIN, transformer)):
                return code
            try:
                return ordinary(loader, fullname)
            except BaseException as error:
                # A syntax error's traceback must not show this frame, and a bare `raise` does not add it.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise

        type.__setattr__(SourceFileLoader, "get_code", get_code)
        if "_pytest" in sys.modules:
            pytest.supply_code(lambda name, path, config: self.load(name, path, _pytest_dialect(config)))

    def _count_references(self, frame: FrameType | None) -> list[tuple[int, int]]:
        """A frame that began before its module was instrumented still makes plain functions.

        Each holds a reference to its code, so the counts of those say when to search the heap again.
        """
        counts = []
        while frame:
            if frame.f_globals.get("__name__") in self._twins and not _core.code_mark(frame.f_code):
                counts += [(id(code), sys.getrefcount(code)) for code in nested_code(frame.f_code)]
            frame = frame.f_back
        return counts

    def _finish_import(self, name: str) -> None:
        if name == "numba.core.bytecode" and name in sys.modules:
            spare_numba(sys.modules[name], self._restore)
        if name in self._importing:
            self._importing.discard(name)
            self._catch_up(stale=True)

    def _catch_up(self, stale: bool, late: bool = False) -> None:
        for name in sys.modules.keys() - self._judged - self.instrumented.keys():
            self._judged.add(name)
            namespace = _namespace(sys.modules.get(name))
            path = namespace.get("__file__")
            is_alias = namespace.get("__name__") != name
            if is_alias or not isinstance(path, str) or not self.selection.selects(name, path):
                continue
            if late:
                self.failed[name] = "it was loaded by an import hook of its own"
            else:
                stale |= self._prepare(name, path, namespace)
        if stale:
            self._swap()

    def _prepare(self, name: str, path: str, namespace: dict[str, Any]) -> bool:
        try:
            self._twins[name] = replacements(path, _dialect_of(namespace))
        except Exception as error:
            self.failed[name] = _explain(error)
            return False
        if _is_being_imported(name):
            self._importing.add(name)
        self._note(name, path)
        return True

    def _restore(self, function: FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        with contextlib.suppress(OSError, SyntaxError):
            if restore_code(function, replacements(code.co_filename, _dialect_of(namespace))):
                self.failed[f"{namespace.get('__name__')}.{code.co_qualname}"] = COMPILED_ANEW

    def _plain_functions(self, modules: Iterable[str]) -> list[tuple[str, FunctionType]]:
        names = {id(_namespace(sys.modules.get(name))): name for name in modules if name in sys.modules}
        found = plain_functions({key: self.instrumented[name] for key, name in names.items()})
        return [(names[id(function.__globals__)], function) for function in found]

    def _swap(self) -> None:
        for name, function in self._plain_functions(self._twins):
            if not swap_code(function, self._twins[name]):
                self.failed[f"{name}.{function.__qualname__}"] = "its code differs from its source file"


def _has_code(thing: object) -> bool:
    return isinstance(getattr(_function_of(thing), "__code__", None), CodeType)


def _explain(error: Exception) -> str:
    if isinstance(error, SyntaxError):
        return f"{error.msg} (line {error.lineno})"
    if isinstance(error, RecursionError):
        return "its expressions are nested too deeply"
    if isinstance(error, OSError):
        return f"its source cannot be read: {error.strerror}"
    return f"racecheck failed to rewrite it: {error!r}"


instrumenter = Instrumenter()
