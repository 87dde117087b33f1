"""Accesses that the standard library makes on the test's behalf, where no instrumented code sees them."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from functools import cached_property, partial, wraps
from types import BuiltinMethodType, FrameType, MethodWrapperType
from typing import Any

from racecheck.explore import _native
from racecheck.explore.primitives.hooks import Function, Hooks, active
from racecheck.explore.tasks import CONCURRENT
from racecheck.instrument.operations import CONTAINERS, METHODS
from racecheck.instrument.session import instrumenter
from racecheck.shadow import _core
from racecheck.shadow.effects import READS, Effect, Mark
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

_getframe = sys._getframe
_EFFECTS = {name: operation.effect for names, operation in METHODS.items() for name in names.split()}


def install(hooks: Hooks) -> None:
    hooks.attribute(Future, "add_done_callback", _add_done_callback)
    hooks.attribute(ThreadPoolExecutor, "submit", _submit)
    hooks.attribute(cached_property, "__get__", _fill_property)
    for name in ("__getitem__", "__setitem__", "__delitem__"):
        effect = Effect.READ_ATTRIBUTE if name == "__getitem__" else Effect.WRITE_ATTRIBUTE
        hooks.attribute(os._Environ, name, partial(_environment, effect))


def announce_call(job: object) -> None:
    """If `job` is a container's method, such as `results.append`, calling it is a step."""
    if access := _access_of(job):
        _core.announce(access[0], None, access[1])


def announcing(job: Function) -> Function:
    """`job`, or if it is a container's method, a function that announces it and calls it."""
    if not _native.level() or not _access_of(job):
        return job

    def call(*args: object, **keywords: object) -> Any:
        announce_call(job)
        return job(*args, **keywords)

    return call


def _access_of(job: Any) -> tuple[object, Effect] | None:
    while type(job) is partial:
        job = job.func
    if type(job) not in (BuiltinMethodType, MethodWrapperType) or job.__name__ not in _EFFECTS:
        return None
    kind, effect = type(job.__self__), _EFFECTS[job.__name__]
    if not issubclass(kind, CONTAINERS):
        return None
    reads = effect in READS or (effect == Effect.GET_OR_FILL and not issubclass(kind, defaultdict))
    return job.__self__, Effect.READ_ALL if reads else Effect.REARRANGE


def _add_done_callback(real: Function) -> Function:
    @wraps(real)
    def add_done_callback(self: object, fn: Function) -> Any:
        return real(self, announcing(fn))

    return add_done_callback


def _submit(real: Function) -> Function:
    @wraps(real)
    def submit(self: object, fn: Function, /, *args: object, **keywords: object) -> Any:
        return real(self, announcing(fn), *args, **keywords)

    return submit


def _fill_property(real: Function) -> Function:
    def get(descriptor: Any, instance: object, owner: type | None = None) -> Any:
        if instance is None or not _native.level() or not instrumenter.is_instrumented(descriptor.func):
            return real(descriptor, instance, owner)

        def compute(instance: object) -> object:
            value = descriptor.func(instance)
            _core.announce(instance, descriptor.attrname, Effect.WRITE_ATTRIBUTE)
            return value

        stand_in = copy(descriptor)
        stand_in.func = compute
        return real(stand_in, instance, owner)

    return get


def _is_for_the_test(frame: FrameType) -> bool:
    """The test runner uses the environment too, and not alike in every schedule."""
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
        frame = frame.f_back
    return _core.code_mark(frame.f_code) == Mark.CHECKED


def _environment(effect: Effect, real: Function) -> Function:
    def step(environment: object, name: object, *_: object) -> None:
        if _native.level() == CONCURRENT and type(name) is str and _is_for_the_test(_getframe(1)):
            active.runtime.access(None, environment, name, int(effect))

    return _core.around(real, step, None, True)
