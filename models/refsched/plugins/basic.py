"""The plugins that are each a single rule."""

from __future__ import annotations

from collections.abc import Sequence

from refsched.api.objects import Node, Pod, Taint
from refsched.cluster.api_server import ApiError
from refsched.framework.cycle_state import READING, CycleState, require
from refsched.framework.events import ActionType, ClusterEvent
from refsched.framework.interfaces import (
    MAX_NODE_SCORE,
    BindPlugin,
    FilterPlugin,
    PreEnqueuePlugin,
    PreFilterPlugin,
    QueueSortPlugin,
    ScorePlugin,
)
from refsched.framework.node_info import NodeInfo
from refsched.framework.status import Status
from refsched.queue.entry import QueuedPodInfo

_CORDON = Taint("node.kubernetes.io/unschedulable")
_SMALLEST_IMAGES, _LARGEST_IMAGE = 23 * 2**20, 1000 * 2**20


def is_same_pod(pod: Pod, old: Pod | None, new: Pod | None) -> bool:
    """The hint for a change that matters only in the rejected pod itself."""
    return new is not None and new.uid == pod.uid


class SchedulingGates(PreEnqueuePlugin):
    name = "SchedulingGates"

    def pre_enqueue(self, pod: Pod) -> Status | None:
        if pod.scheduling_gates:
            return Status.unresolvable(f"waiting for scheduling gates: [{' '.join(pod.scheduling_gates)}]")
        return None

    def events_to_register(self) -> Sequence[ClusterEvent]:
        return (ClusterEvent("Pod", ActionType.UPDATE_POD_SCHEDULING_GATES_ELIMINATED, is_same_pod),)


class PrioritySort(QueueSortPlugin):
    name = "PrioritySort"

    def less(self, first: QueuedPodInfo, second: QueuedPodInfo) -> bool:
        one, other = first.pod.priority, second.pod.priority
        return one > other or (one == other and first.timestamp < second.timestamp)


class NodeUnschedulable(FilterPlugin):
    name = "NodeUnschedulable"

    def filter(self, state: CycleState, pod: Pod, node_info: NodeInfo) -> Status | None:
        if node_info.node.unschedulable and not pod.tolerates(_CORDON):
            return Status.unresolvable("node(s) were unschedulable")
        return None

    def events_to_register(self) -> Sequence[ClusterEvent]:
        def opened(pod: Pod, old: Node | None, new: Node) -> bool:
            return not new.unschedulable and (old is None or old.unschedulable)

        return (
            ClusterEvent("Node", ActionType.ADD | ActionType.UPDATE_NODE_TAINT, opened),
            ClusterEvent("Pod", ActionType.UPDATE_POD_TOLERATION, is_same_pod),
        )


class NodeName(FilterPlugin):
    name = "NodeName"

    def filter(self, state: CycleState, pod: Pod, node_info: NodeInfo) -> Status | None:
        if pod.node_name and pod.node_name != node_info.name:
            return Status.unresolvable("node(s) didn't match the requested node name")
        return None

    def events_to_register(self) -> Sequence[ClusterEvent]:
        return (ClusterEvent("Node", ActionType.ADD),)


class NodePorts(PreFilterPlugin, FilterPlugin):
    name = "NodePorts"
    _KEY = "PreFilterNodePorts"

    def pre_filter(self, state: CycleState, pod: Pod, nodes: Sequence[NodeInfo]) -> Status | None:
        if not pod.host_ports:
            return Status.skip()
        state.write(self._KEY, pod.host_ports)
        return None

    def filter(self, state: CycleState, pod: Pod, node_info: NodeInfo) -> Status | None:
        wanted = require(state, self._KEY, READING)
        if any(port.conflicts_with(used) for used in node_info.used_ports for port in wanted):
            return Status.unschedulable("node(s) didn't have free ports for the requested pod ports")
        return None

    def events_to_register(self) -> Sequence[ClusterEvent]:
        def freed_a_port(pod: Pod, old: Pod, new: None) -> bool:
            return any(port.conflicts_with(used) for used in old.host_ports for port in pod.host_ports)

        return ClusterEvent("Pod", ActionType.DELETE, freed_a_port), ClusterEvent("Node", ActionType.ADD)


class ImageLocality(ScorePlugin):
    name = "ImageLocality"

    def score(self, state: CycleState, pod: Pod, node_info: NodeInfo) -> int:
        images = node_info.image_states
        if not images:
            return 0
        containers, node_count = pod.init_containers + pod.containers, len(self.handle.snapshot.nodes)
        total = 0
        for container in containers:
            is_tagged = container.image.rfind(":") > container.image.rfind("/")
            if image := images.get(container.image if is_tagged else f"{container.image}:latest"):
                # An image that few nodes hold counts for less, or those few would get every pod.
                total += int(image.size * (image.node_count / node_count))
        low, high = _SMALLEST_IMAGES, _LARGEST_IMAGE * len(containers)
        return MAX_NODE_SCORE * (min(max(total, low), high) - low) // (high - low)


class DefaultBinder(BindPlugin):
    name = "DefaultBinder"

    def bind(self, state: CycleState, pod: Pod, node_name: str) -> Status | None:
        try:
            self.handle.api.bind(pod, node_name)
        except ApiError as error:
            return Status.error(str(error))
        return None
