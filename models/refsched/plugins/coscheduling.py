"""Gang scheduling, as in scheduler-plugins v0.34: a group's pods are bound together or not at all."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from racecheck import RWLock, SyncMap
from refsched.api.fields import Field
from refsched.api.objects import POD_GROUP_LABEL, Pod, PodGroup
from refsched.api.resources import CPU, PODS, add_resources
from refsched.framework.cycle_state import PODS_TO_ACTIVATE, CycleState
from refsched.framework.events import ActionType, ClusterEvent
from refsched.framework.handle import Handle
from refsched.framework.node_info import NodeInfo
from refsched.framework.status import NodeStatuses, Status
from refsched.framework.waiting import WaitingPod
from refsched.plugins.configured import Configured
from refsched.queue.entry import QueuedPodInfo


def group_key(pod: Pod) -> str:
    """Empty for a pod in no group."""
    name = pod.labels.get(POD_GROUP_LABEL)
    return f"{pod.namespace}/{name}" if name else ""


def activates_siblings(assigned: int, min_member: int) -> bool:
    """Only the first member to wait does. When each did, a gang of N made (N - 1)² requests."""
    return assigned == 1 and assigned < min_member


@dataclass(frozen=True)
class GangSettings:
    permit_seconds: int
    backoff_seconds: int
    reject_percentage: int


class Coscheduling(Configured[GangSettings]):
    name = "Coscheduling"
    activation_rule = staticmethod(activates_siblings)

    def __init__(self, args: Mapping[str, Any], handle: Handle) -> None:
        super().__init__(args, handle)
        self.lock = RWLock()
        self.assigned: dict[str, set[str]] = {}  # pod names by group
        self._last_failure: SyncMap[str, float] = SyncMap()
        self._backed_off_until: SyncMap[str, float] = SyncMap()
        self._has_room_until: SyncMap[str, float] = SyncMap()
        handle.informers.add_handler(
            self.name, Pod, self._on_bound_pod, lambda pod: bool(pod.node_name and group_key(pod))
        )

    @staticmethod
    def read_settings(args: Field) -> GangSettings:
        percentage, alias = "podGroupRejectPercentage", "podGroupRejectThreshold"
        args.only("permitWaitingTimeSeconds", "podGroupBackoffSeconds", percentage, alias)
        return GangSettings(
            args["permitWaitingTimeSeconds"].integer(60, low=0),
            args["podGroupBackoffSeconds"].integer(0, low=0),
            (args[percentage] or args[alias]).integer(10, 0, 100),
        )

    def events_to_register(self) -> Sequence[ClusterEvent]:
        return ClusterEvent("Pod", ActionType.ADD), ClusterEvent(
            PodGroup.kind, ActionType.ADD | ActionType.UPDATE
        )

    def assign(self, pod: Pod) -> int:
        """Returns how many of its group are now assigned."""
        with self.lock.write():
            names = self.assigned.setdefault(group_key(pod), set())
            names.add(pod.name)
            return len(names)

    def unassign(self, pod: Pod) -> None:
        with self.lock.write():
            names = self.assigned.get(group_key(pod), set())
            names.discard(pod.name)
            if not names:
                self.assigned.pop(group_key(pod), None)

    def assigned_count(self, key: str) -> int:
        with self.lock.read():
            return len(self.assigned.get(key, ()))

    def _on_bound_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old is None and new:
            self.assign(new)
        elif new is None and old:
            self.unassign(old)

    def group_of(self, pod: Pod) -> PodGroup | None:
        key = group_key(pod)
        return self.handle.informers.get(PodGroup, key) if key else None

    def members(self, group: PodGroup) -> list[Pod]:
        return [each for each in self.handle.informers.all(Pod) if group_key(each) == group.key]

    def less(self, first: QueuedPodInfo, second: QueuedPodInfo) -> bool:
        if first.pod.priority != second.pod.priority:
            return first.pod.priority > second.pod.priority
        return (self._since(first), first.pod.key) < (self._since(second), second.pod.key)

    def _since(self, entry: QueuedPodInfo) -> float:
        if group := self.group_of(entry.pod):
            failed = self._last_failure.load(group.key)
            return (group.creation_timestamp or 0.0) if failed is None else failed
        return entry.initial_attempt_timestamp or 0.0

    def _is_pending(self, deadlines: SyncMap[str, float], group: PodGroup) -> bool:
        deadline = deadlines.load(group.key)
        return deadline is not None and self.handle.clock.now() < deadline

    def pre_filter(self, state: CycleState, pod: Pod, nodes: Sequence[NodeInfo]) -> Status | None:
        group = self.group_of(pod)
        if group is None:
            return None
        if self._is_pending(self._backed_off_until, group):
            return Status.unresolvable(f"podGroup {group.key} failed recently")
        ready = sum(not each.scheduling_gates for each in self.members(group))
        if ready < group.min_member:
            return Status.unresolvable(
                f"pre-filter pod {pod.name} cannot find enough sibling pods, current pods number: {ready},"
                f" minMember of group: {group.min_member}"
            )
        if group.min_resources and not self._is_pending(self._has_room_until, group):
            if gap := _resource_gap(group, nodes):
                return Status.unresolvable(f"resource gap: {gap}")
            self._has_room_until.store(group.key, self.handle.clock.now() + self.settings.permit_seconds)
        return None

    def post_filter(self, state: CycleState, pod: Pod, statuses: NodeStatuses) -> Status:
        group = self.group_of(pod)
        if group is None:
            return Status.unschedulable("can not find pod group")
        missing = group.min_member - self.assigned_count(group.key)
        if 100 * missing <= self.settings.reject_percentage * group.min_member:
            return Status.unschedulable()
        if self.settings.backoff_seconds and len(self.members(group)) >= group.min_member:
            self._backed_off_until.store(group.key, self.handle.clock.now() + self.settings.backoff_seconds)
        self._give_up(group, "optimistic rejection in PostFilter")
        return Status.unschedulable(
            f"PodGroup {group.key} gets rejected due to Pod {pod.name} is unschedulable even after PostFilter"
        )

    def reserve(self, state: CycleState, pod: Pod, node_name: str) -> None:
        """Nothing to reserve: it is Unreserve that this plugin needs."""

    def unreserve(self, state: CycleState, pod: Pod, node_name: str) -> None:
        self.unassign(pod)
        if group := self.group_of(pod):
            self._give_up(group, "rejection in Unreserve")

    def permit(self, state: CycleState, pod: Pod, node_name: str) -> Status | None:
        if not group_key(pod):
            return None
        group = self.group_of(pod)
        if group is None:
            return Status.unschedulable("PodGroup not found")
        # Until its Unreserve runs, a member that timed out would still make up the number.
        for other in self.handle.waiting_pods.turned_away():
            if group_key(other) == group.key:
                self.unassign(other)
        assigned = self.assign(pod)
        if self.activation_rule(assigned, group.min_member):
            state.read(PODS_TO_ACTIVATE).add(*(each for each in self.members(group) if each.uid != pod.uid))
        if assigned < group.min_member:
            timeout = group.schedule_timeout_seconds
            return Status.wait((self.settings.permit_seconds or 60) if timeout is None else timeout)
        self._for_waiting(group, lambda waiting: waiting.allow(self.name))
        self._last_failure.delete(group.key)
        return None

    def _give_up(self, group: PodGroup, message: str) -> None:
        self._for_waiting(group, lambda waiting: waiting.reject(self.name, message))
        self._has_room_until.delete(group.key)
        self._last_failure.store(group.key, self.handle.clock.now())

    def _for_waiting(self, group: PodGroup, act: Callable[[WaitingPod], None]) -> None:
        self.handle.waiting_pods.iterate(lambda each: act(each) if group_key(each.pod) == group.key else None)


def _resource_gap(group: PodGroup, nodes: Sequence[NodeInfo]) -> str:
    """What the cluster lacks for the group's minResources, if its own pods were gone."""
    lacking = {**group.min_resources, PODS: group.min_member}
    for node_info in nodes:
        free = dict(node_info.allocatable)
        for pod in node_info.pods:
            if group_key(pod) != group.key:
                free = add_resources(free, {**pod.requests, PODS: 1}, -1)
        lacking = {
            name: amount - free.get(name, 0) for name, amount in lacking.items() if amount > free.get(name, 0)
        }
    return ", ".join(f"{name} {amount}{'m' * (name == CPU)}" for name, amount in sorted(lacking.items()))
