"""Volcano's device accounting, as a plugin.

Some device resources describe a share of a GPU, not a stock on the node, and are left out of the sums. Their
names are in one list, which the node handler rebuilds under its own lock while the scheduling thread reads it
without that lock. So the list needs a lock of its own.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from racecheck import RWLock, watch
from refsched.api.objects import Node, Pod, PodGroup
from refsched.api.resources import Resources, add_resources, is_extended
from refsched.framework.cycle_state import CycleState
from refsched.framework.events import ActionType, ClusterEvent
from refsched.framework.handle import Handle
from refsched.framework.interfaces import FilterPlugin, PreFilterPlugin
from refsched.framework.node_info import NodeInfo
from refsched.framework.status import Status
from refsched.plugins.coscheduling import group_key
from refsched.plugins.node_resources import shortages

VGPU_NUMBER = "volcano.sh/vgpu-number"
VGPU_SHARES = ("volcano.sh/vgpu-memory", "volcano.sh/vgpu-memory-percentage", "volcano.sh/vgpu-cores")
_KEY = "PreFilterVolcanoDevices"


@watch
class IgnoredDevicesList:
    """`names` may be touched only under `lock`, as `set` and `range` do."""

    def __init__(self) -> None:
        self.lock = RWLock()
        self.names: list[str] = []

    def set(self, *groups: Iterable[str]) -> None:
        with self.lock.write():
            self.names.clear()
            for group in groups:
                self.names.extend(group)

    def range(self, visit: Callable[[str], bool]) -> bool:
        """Calls `visit` with each name until it returns True, and returns whether it did."""
        with self.lock.read():
            for name in self.names:
                if visit(name):
                    return True
        return False


def new_resource(resources: Resources, ignored: IgnoredDevicesList) -> dict[str, int]:
    """The devices among the resources, without those whose very name is ignored."""
    return {
        name: amount
        for name, amount in resources.items()
        if is_extended(name) and not ignored.range(name.__eq__)
    }


def inqueue_resource(minimum: Resources, ignored: IgnoredDevicesList) -> dict[str, int]:
    """The devices that a group needs to start, without those whose name contains an ignored one."""

    def is_ignored(name: str) -> bool:
        return ignored.range(lambda entry: bool(entry) and entry in name)

    return {name: amount for name, amount in minimum.items() if is_extended(name) and not is_ignored(name)}


class VolcanoDevices(PreFilterPlugin, FilterPlugin):
    """Set NodeResourcesFit's `ignoredResourceGroups` to `[volcano.sh]`, so that this plugin decides."""

    name = "VolcanoDevices"
    ignored_devices_type: Callable[[], IgnoredDevicesList] = IgnoredDevicesList

    def __init__(self, args: Mapping[str, Any], handle: Handle) -> None:
        super().__init__(args, handle)
        self.ignored_devices = self.ignored_devices_type()
        self.cache_lock = threading.Lock()
        self.set_node_others_resource()
        handle.informers.add_handler(self.name, Node, self._on_node)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if new:
            self.set_node_others_resource()

    def set_node_others_resource(self) -> None:
        with self.cache_lock:
            # Each kind of device gives its names; GPU sharing has none, and says so with an empty one.
            self.ignored_devices.set([""], VGPU_SHARES)

    def pre_filter(self, state: CycleState, pod: Pod, nodes: Sequence[NodeInfo]) -> Status | None:
        if group := self.handle.informers.get(PodGroup, group_key(pod)):
            total: Resources = {}
            for node_info in nodes:
                total = add_resources(total, node_info.allocatable)
            needed = inqueue_resource(group.min_resources, self.ignored_devices)
            if lacking := [name for name, amount in needed.items() if amount > total.get(name, 0)]:
                return Status.unresolvable(
                    f"the cluster has too little {', '.join(lacking)} for PodGroup {group.key}"
                )
        requests = tuple(each for each in new_resource(pod.requests, self.ignored_devices).items() if each[1])
        if not requests:
            return Status.skip()
        state.write(_KEY, requests)
        return None

    def filter(self, state: CycleState, pod: Pod, node_info: NodeInfo) -> Status | None:
        return shortages(state.read(_KEY), node_info)

    def events_to_register(self) -> Sequence[ClusterEvent]:
        return (
            ClusterEvent("Pod", ActionType.DELETE),
            ClusterEvent("Node", ActionType.ADD | ActionType.UPDATE_NODE_ALLOCATABLE),
            ClusterEvent(PodGroup.kind, ActionType.UPDATE | ActionType.DELETE),
        )
