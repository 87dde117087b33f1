"""The real scheduler, with every step that the invariants need written into the ledger."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from racecheck import ThreadMachine
from refsched.api.objects import Pod
from refsched.checking.machines.ledger import Backoffs, Gangs, Placements, has_succeeded, listed
from refsched.cluster.api_server import ApiServer, Change
from refsched.config.model import Configuration
from refsched.framework.interfaces import PluginFactory, PreFilterResult
from refsched.framework.observer import PluginCall
from refsched.framework.status import Code, Status
from refsched.plugins.coscheduling import Coscheduling, group_key
from refsched.plugins.registry import BUILT_IN
from refsched.queue.entry import QueuedPodInfo
from refsched.scheduler.parts import Parts
from refsched.scheduler.scheduler import Scheduler

_RECORDED = frozenset({"Reserve", "Unreserve", "Permit", "Bind"})
_UNDER_THE_QUEUE_LOCK = frozenset({"QueueSort", "PreEnqueue"})


class AuditedScheduler(Scheduler):
    """It listens on the instances that `parts` built, so a faulty part is audited like the default one."""

    def __init__(
        self,
        machine: ThreadMachine,
        api: ApiServer,
        configuration: Configuration,
        plugins: Iterable[PluginFactory],
        parts: Parts,
        parallelism: int,
    ) -> None:
        self._machine = machine
        self.placed, self.gangs, self.backoffs = Placements(), Gangs(), Backoffs()
        self.refused_by_strangers: set[str] = set()
        """The UIDs of pods that a plugin of the user's has held back: only it knows where they could run."""
        self._at_permit: tuple[list[Pod], list[Pod]] = ([], [])
        super().__init__(
            api, configuration, plugins=plugins, parts=parts, parallelism=parallelism, observer=self._called
        )
        for each in api.watch(self._changed):
            self._changed(Change(None, each), None)
        self._listen(self.queue, "activate", before=self._activating)
        self._listen(self.queue, "_push_active", before=self._pushing)
        self._listen(self.queue.backoff, "record_failure", after=self._failed)

    def pause_after_each_cycle(self) -> None:
        """Ends the scheduling thread's turn before it takes the next pod and refreshes the snapshot."""
        with self._machine.unobserved():
            self._on_attempt = lambda attempt: self._machine.checkpoint("between cycles")

    def _crashed(self, error: Exception) -> None:
        raise error

    def _listen(
        self,
        owner: object,
        name: str,
        before: Callable[[Any], None] | None = None,
        after: Callable[[Any], None] | None = None,
    ) -> None:
        method, unobserved = getattr(owner, name), self._machine.unobserved

        def heard(argument: object) -> None:
            if before:
                with unobserved():
                    before(argument)
            method(argument)
            if after:
                with unobserved():
                    after(argument)

        setattr(owner, name, heard)

    def _changed(self, change: Change, due: float | None) -> None:
        with self._machine.unobserved():
            self.placed.changed(change)
            self.gangs.changed(change)

    def _activating(self, pods: Sequence[Pod]) -> None:
        # An eviction's thread wakes its own preemptor, which has nothing to do with the gang.
        if not threading.current_thread().name.startswith("eviction"):
            for pod in pods:
                self.gangs.activated(pod)

    def _pushing(self, entry: QueuedPodInfo) -> None:
        flushers = self.queue.backoff_flusher.name, self.queue.unschedulable_flusher.name
        if threading.current_thread().name in flushers:
            self.backoffs.flushed(entry, self.clock.now())

    def _failed(self, entry: QueuedPodInfo) -> None:
        self.backoffs.failed(entry, self.queue.backoff.duration(entry), entry.timestamp)

    def _called(self, call: PluginCall) -> None:
        point = call.point
        if not call.ended and point not in _UNDER_THE_QUEUE_LOCK:
            self._machine.checkpoint(f"{point} {call.pod.name} {call.node}")
        if call.plugin not in BUILT_IN and isinstance(call.result, Status | PreFilterResult):
            with self._machine.unobserved():
                self._record_refusal(call)
        if point in _RECORDED:
            with self._machine.unobserved():
                self._record_placement(call)
                if call.plugin == Coscheduling.name and group_key(call.pod):
                    self._record_gang(call)

    def _record_refusal(self, call: PluginCall) -> None:
        if call.point != "PostFilter" and getattr(call.result, "code", None) not in (Code.SUCCESS, Code.SKIP):
            self.refused_by_strangers.add(call.pod.uid)

    def _record_placement(self, call: PluginCall) -> None:
        match call.point, call.ended:
            case "Reserve", False:
                self.placed.reserving(call.plugin, call.pod, self.snapshot.by_name[call.pod.node_name].node)
            case "Unreserve", False:
                self.placed.unreserving(call.plugin, call.pod)
            case "Bind", False:
                self.placed.binding(call.pod)
            case "Bind", True if has_succeeded(call.result):
                self.placed.bound(call.pod)

    def _record_gang(self, call: PluginCall) -> None:
        pod, gangs = call.pod, self.gangs
        match call.point, call.ended:
            case "Permit", False:
                self._at_permit = self._undecided(pod), gangs.passed(pod)
            case "Permit", True if has_succeeded(call.result):
                if left := self._undecided(pod):
                    raise AssertionError(
                        f"only part of the gang {group_key(pod)} passes Permit: {pod.name} goes on, and"
                        f" leaves {listed(left)} waiting"
                    )
                gangs.let_through(pod, *self._at_permit)
            case "Permit", True if isinstance(call.result, Status) and call.result.code is Code.WAIT:
                gangs.told_to_wait(pod, self._undecided(pod))
            case "Unreserve", False:
                gangs.unreserving(pod)
            case "Unreserve", True:
                gangs.unreserved(pod)

    def _undecided(self, pod: Pod) -> list[Pod]:
        """The members of its gang that Coscheduling holds at Permit, and that nothing has turned away."""
        return [
            member
            for member in list(self.gangs.waiting[group_key(pod)].values())
            if (waiting := self.waiting_pods.get(member.uid))
            and waiting.is_undecided()
            and Coscheduling.name in waiting.pending_plugins()
        ]
