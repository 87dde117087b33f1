"""Installs and removes the handlers of the primitives."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from racecheck.explore import _native
from racecheck.shadow import _core
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explore.runtime import Runtime

keep_builtins(globals())

Function = Callable[..., Any]


class Active:
    """The schedule that is running. A handler is called only while there is one."""

    runtime: Runtime


active = Active()


class Hooks:
    def __init__(self) -> None:
        self._builtins: list[tuple[object, Function]] = []
        self._attributes: list[tuple[object, str, object]] = []
        self._shadows: list[tuple[object, str]] = []

    def builtin(self, owner: object, names: str, level: int, wrap: Callable[[Function], Function]) -> None:
        """From `level` up, send these C functions to `wrap(real)`, skipping any that this Python lacks."""
        for name in names.split():
            builtin = getattr(owner, name, None)
            if type(builtin).__name__ in ("builtin_function_or_method", "method_descriptor"):
                real = self._real(builtin)
                self._builtins.append((builtin, real))
                _core.intercept(builtin, _native.divert(real, wrap(real), level))

    @staticmethod
    def _real(builtin: object) -> Function:
        # The only way to learn the handler is to replace it. A thread that calls meanwhile waits for it.
        found: list[Function] = []

        def meanwhile(*args: object, **keywords: object) -> object:
            while not found:
                pass
            return found[0](*args, **keywords)

        found.append(_core.intercept(builtin, meanwhile))
        return found[0]

    def attribute(self, owner: object, name: str, wrap: Callable[[Function], object]) -> None:
        real = vars(owner)[name]
        self._attributes.append((owner, name, real))
        setattr(owner, name, wrap(real))

    def shadow_builtin(self, module: object, name: str, value: object) -> None:
        """Give one module its own meaning for a built-in name."""
        self._shadows.append((module, name))
        setattr(module, name, value)

    def remove(self) -> None:
        while self._shadows:
            delattr(*self._shadows.pop())
        while self._attributes:
            setattr(*self._attributes.pop())
        while self._builtins:
            _core.intercept(*self._builtins.pop())
