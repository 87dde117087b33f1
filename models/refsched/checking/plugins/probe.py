"""Stands between the framework and the plugin under test, and sees each call."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import FrozenInstanceError, dataclass, field, replace
from functools import partial
from traceback import walk_tb
from typing import TYPE_CHECKING, Any, NamedTuple

from racecheck import UsageError, watch
from refsched.checking.plugins.belongings import misnamed, outside_state
from refsched.checking.plugins.rules import (
    BESIDE_THE_CYCLE,
    HANDLER,
    HINT,
    PHASES,
    ROLE,
    UNDER_THE_QUEUE_LOCK,
    Broken,
    function_of,
    place_of,
)
from refsched.framework.cycle_state import StateNotFoundError
from refsched.framework.events import WILDCARD, ClusterEvent
from refsched.framework.handle import Handle
from refsched.framework.interfaces import EXTENSION_POINTS, PluginFactory, plugin_name
from refsched.framework.status import Code, Status
from refsched.scheduler.profiles import build_plugin

if TYPE_CHECKING:
    from refsched.checking.plugins.staging import Setting
    from refsched.scheduler.algorithm import Attempt

Method = Callable[..., Any]
LINGER = 0.004


class Seen(NamedTuple):
    phase: str
    code: Code


@dataclass
class Record:
    """What one run leaves behind.

    Threads only append to it. One that read it would be ordered after the writer, which would hide races.
    """

    seen: list[Seen] = field(default_factory=list)
    broken: list[Broken] = field(default_factory=list)
    functions: list[tuple[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    missing_state: list[str] = field(default_factory=list)
    refusal: UsageError | None = None
    setting: Setting | None = None
    first: Attempt | None = None


class Probe:
    """Makes the plugin, and then passes for it. One serves one scheduler."""

    slow_cycles = False
    """On threads, whether a scheduling cycle takes long enough for events to arrive in the middle."""

    def __init__(self, factory: PluginFactory) -> None:
        self._factory = factory
        self.name = plugin_name(factory)
        self.plugin: Any = None
        self.record = Record()

    def __call__(self, args: Mapping[str, Any], handle: Handle) -> Any:
        self.handle = handle
        add_handler = handle.informers.add_handler

        def add_probed(name: str, kinds: Any, handler: Method, accepts: Any = None) -> None:
            add_handler(name, kinds, self._probed(HANDLER, handler), accepts)

        vars(handle.informers)["add_handler"] = add_probed
        try:
            self.plugin = plugin = build_plugin(self.name, self._factory, args, handle)
        finally:
            del vars(handle.informers)["add_handler"]
        if not any(hasattr(plugin, method) for method in EXTENSION_POINTS.values()):
            raise UsageError(
                f"plugin {self.name} extends no extension point, so there is nothing to check. Give it a"
                " method such as `def filter(self, state, pod, node_info)`:"
                f" one of {', '.join(EXTENSION_POINTS.values())}"
            )
        if hasattr(plugin, "reserve") != hasattr(plugin, "unreserve"):
            raise UsageError(
                f"plugin {self.name} needs both reserve and unreserve, or neither is ever called"
            )
        self.record.notes += misnamed(plugin)
        self.built()
        front = {
            name: self._probed(phase, getattr(plugin, name))
            for name, phase in PHASES.items()
            if hasattr(plugin, name)
        }
        return _Front(plugin, {**front, "events_to_register": self._events})

    def _events(self) -> Sequence[ClusterEvent]:
        events = (
            self.plugin.events_to_register() if hasattr(self.plugin, "events_to_register") else (WILDCARD,)
        )
        return [replace(each, hint=self._probed(HINT, each.hint)) if each.hint else each for each in events]

    def _probed(self, phase: str, method: Method) -> Method:
        self.record.functions.append((phase, function_of(method)))
        return partial(self.around, phase, method)

    def built(self) -> None:
        """The plugin exists, and nothing has called it yet."""

    def around(self, phase: str, method: Method, *arguments: Any) -> Any:
        """What the framework calls."""
        return self.call(phase, method, *arguments)

    def call(self, phase: str, method: Method, *arguments: Any) -> Any:
        try:
            answer = method(*arguments)
        except Exception as error:
            self.record.seen.append(Seen(phase, Code.ERROR))
            if isinstance(error, StateNotFoundError):
                self.record.missing_state.append(f"{phase} read CycleState: {error}")
            if isinstance(error, StateNotFoundError | Broken):
                raise
            raise self._raised(phase, method, error) from error
        self.record.seen.append(Seen(phase, answer.code if isinstance(answer, Status) else Code.SUCCESS))
        if phase == "Filter" and answer is None and arguments[1].annotations.get(ROLE) == "refused":
            # A plugin's queueing hints are asked only about pods that were refused in its name.
            return Status.unresolvable("refused for the sake of the check")
        return answer

    def _raised(self, phase: str, method: Method, error: Exception) -> Broken:
        place = place_of(method)
        for frame, line in walk_tb(error.__traceback__):
            if frame.f_code.co_filename == place[0]:
                place = (place[0], line, frame.f_code.co_qualname)
        rule = "read-only" if isinstance(error, FrozenInstanceError) else "no-exception"
        detail = f"it raised {type(error).__name__}: {error}"
        if (
            isinstance(error, AttributeError)
            and error.obj is self.plugin
            and error.name in ("args", "handle")
        ):
            detail += "; derive it from Plugin, and have __init__(self, args, handle) call super()'s"
        return self.breaks(phase, rule, detail, place)

    def breaks(self, phase: str, rule: str, detail: str, place: tuple[str, int, str] | None = None) -> Broken:
        """It is also kept, since the plugin may catch it."""
        functions = self.record.functions
        function = next((each for name, each in functions if name == phase), functions[0][1])
        self.record.broken.append(broken := Broken(phase, rule, detail, place or place_of(function)))
        return broken


class _Front:
    def __init__(self, plugin: Any, methods: Mapping[str, Method]) -> None:
        vars(self).update(methods, _plugin=plugin)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plugin, name)


class ThreadedProbe(Probe):
    """Watches all that the plugin holds, and makes it slow wherever it may run beside a scheduling cycle."""

    def built(self) -> None:
        # Watched first, and shallowly, so that the deep watch below stops at the scheduler's own parts.
        for part in (self.handle, *vars(self.handle).values()):
            if type(part).__module__.startswith("refsched."):
                watch(part)
        watch(self.plugin, self.name, deep=True)
        for name, value in outside_state(type(self.plugin)):
            watch(value, name, deep=True)

    def around(self, phase: str, method: Method, *arguments: Any) -> Any:
        # The scheduler's own locks order a prompt call with the next cycle by chance. A sleep orders nothing.
        lingers = phase not in UNDER_THE_QUEUE_LOCK and (self.slow_cycles or phase in BESIDE_THE_CYCLE)
        if lingers:
            time.sleep(LINGER)
        answer = self.call(phase, method, *arguments)
        if lingers:
            time.sleep(LINGER)
        return answer
