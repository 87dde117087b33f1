"""Changes to the standard library, and to other libraries, that can be taken back."""

from __future__ import annotations

import sys
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from types import BuiltinFunctionType, CodeType, MethodDescriptorType
from typing import Any

from racecheck.dependencies.stdlib import check_absence, naming_what_is_missing
from racecheck.instrument import imports
from racecheck.shadow import _core, _native
from racecheck.shadow.effects import Mark
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

Function = Callable[..., Any]
_IN_C = (BuiltinFunctionType, MethodDescriptorType)


class Layer(IntEnum):
    """The explorer's patches wrap the detector's, whichever are made first."""

    DETECT = 0
    CONTROL = 1


def mark(owner: Any, names: str, kind: Mark) -> None:
    """Tell the lock hooks what these functions are. They may be instrumented."""
    for name in names.split():
        if not hasattr(owner, name):
            check_absence(owner, name)
        code = getattr(getattr(owner, name, None), "__code__", None)
        if isinstance(code, CodeType) and _core.code_mark(code) != Mark.CHECKED:
            _core.mark_code(code, kind)


class _Patch:
    """A C function is replaced in its method table, which also reaches copies that were bound earlier."""

    def __init__(self, layer: Layer, owner: Any, name: str, builtin: Any, wrap: Function, level: int) -> None:
        self.layer, self._owner, self._name, self._wrap, self._level = layer, owner, name, wrap, level
        self._builtin = builtin
        self._others = _applied.setdefault((id(owner), name), [])

    def install(self) -> None:
        self._beneath_higher_layers(self._apply)
        self._others.append(self)

    def undo(self) -> None:
        self._others.remove(self)
        self._beneath_higher_layers(self._remove)

    def _beneath_higher_layers(self, change: Callable[[], None]) -> None:
        if not self._others:
            change()
            return
        higher = [each for each in self._others if each.layer > self.layer]
        for each in reversed(higher):
            each._remove()
        change()
        for each in higher:
            each._apply()

    def _apply(self) -> None:
        self._real = _core.intercept(self._builtin, None) if self._builtin else vars(self._owner)[self._name]
        handler = self._wrap(self._real)
        self._set(_native.divert(self._real, handler, self._level) if self._level else handler)

    def _remove(self) -> None:
        self._set(self._real)

    def _set(self, function: Any) -> None:
        if self._builtin:
            _core.intercept(self._builtin, function)
        else:
            _native.force_attribute(self._owner, self._name, function)


_applied: dict[tuple[int, str], list[_Patch]] = {}


class Patcher:
    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self._undo: list[Callable[[], object]] = []  # An ExitStack would take a twentieth of a short search.

    def undo(self) -> None:
        try:
            while self._undo:
                self._undo.pop()()
        finally:
            if self._undo:
                self.undo()

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def replace(self, owner: Any, names: str, wrap: Function, *, level: int = 0) -> None:
        """Replace each attribute with `wrap` of it. The owner may be None, where a platform lacks it.

        With a `level`, only a C function is replaced, and only while the explorer is at that level or above.
        """
        for name in names.split():
            found = getattr(owner, name, None)
            builtin = found if type(found) in _IN_C else None
            if builtin or (not level and owner is not None and name in vars(owner)):
                patch = _Patch(self.layer, owner, name, builtin, wrap, level)
                patch.install()
                self._undo.append(patch.undo)
            elif not (level and hasattr(owner, name)):
                check_absence(owner, name)

    def around(
        self,
        owner: Any,
        names: str,
        before: Function | None = None,
        after: Function | None = None,
        always: bool = False,
    ) -> None:
        """See `around` in _core.pyi."""
        self.replace(owner, names, lambda function: _core.around(function, before, after, always))

    def listen(self, listeners: list[Any], listener: Function) -> None:
        listeners.append(listener)
        self._undo.append(partial(listeners.remove, listener))

    def when_imported(self, name: str, install: Callable[[Any], None]) -> None:
        """So that checking imports nothing that the program would not."""
        waiting = [name]

        def install_once(imported: str) -> None:
            if imported in waiting and imported in sys.modules:
                waiting.clear()
                with naming_what_is_missing():
                    install(sys.modules[name])

        install_once(name)
        if waiting:
            imports.listen_to_imports()
            self.listen(imports.after_import, install_once)
