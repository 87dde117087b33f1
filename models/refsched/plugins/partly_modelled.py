"""The other volume plugins, and DynamicResources.

For a pod that does not use them they do what the real ones do. A pod that needs what is not modelled is
refused with the name of the field, and never placed by guess.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from refsched.api.fields import Field
from refsched.api.labels import BETA_REGION, BETA_ZONE, REGION, ZONE
from refsched.api.objects import PersistentVolume, PersistentVolumeClaim, Pod
from refsched.framework.cycle_state import CycleState, require
from refsched.framework.events import ActionType, ClusterEvent
from refsched.framework.interfaces import FilterPlugin, PreFilterPlugin
from refsched.framework.node_info import NodeInfo
from refsched.framework.status import NodeStatuses, Status
from refsched.plugins.configured import Configured
from refsched.plugins.volume_binding import STORAGE_EVENTS

_CURRENT_LABELS = {BETA_ZONE: ZONE, BETA_REGION: REGION, ZONE: ZONE, REGION: REGION}


def _not_modelled(pod: Pod, prefix: str) -> Status | None:
    fields = [each for each in pod.unmodelled if each.startswith(prefix)]
    return Status.unresolvable(f"refsched does not model {', '.join(fields)}") if fields else None


class VolumeRestrictions(PreFilterPlugin, FilterPlugin):
    """Of its rules, that of ReadWriteOncePod is modelled."""

    name = "VolumeRestrictions"
    _KEY = "PreFilterVolumeRestrictions"

    def pre_filter(self, state: CycleState, pod: Pod, nodes: Sequence[NodeInfo]) -> Status | None:
        if refusal := _not_modelled(pod, "spec.volumes"):
            return refusal
        exclusive = []
        for name in pod.volume_claims:
            claim = self.handle.informers.get(PersistentVolumeClaim, f"{pod.namespace}/{name}")
            if claim is None:
                return Status.unresolvable(f'persistentvolumeclaim "{name}" not found')
            exclusive += [name] if "ReadWriteOncePod" in claim.access_modes else []
        if not exclusive:
            return Status.skip()
        users = _ClaimUsers(pod.namespace, frozenset(exclusive))
        users.count = sum(users.includes(other) for node_info in nodes for other in node_info.pods)
        state.write(self._KEY, users)
        return None

    def _users(self, state: CycleState) -> _ClaimUsers:
        users: _ClaimUsers = require(state, self._KEY, 'cannot read "{}" from cycleState')
        return users

    def add_pod(self, state: CycleState, pod: Pod, added: Pod, node_info: NodeInfo) -> None:
        users = self._users(state)
        users.count += users.includes(added)

    def remove_pod(self, state: CycleState, pod: Pod, removed: Pod, node_info: NodeInfo) -> None:
        users = self._users(state)
        users.count -= users.includes(removed)

    def filter(self, state: CycleState, pod: Pod, node_info: NodeInfo) -> Status | None:
        if self._users(state).count:
            return Status.unschedulable(
                "node(s) unavailable due to PersistentVolumeClaim with ReadWriteOncePod access mode"
                " already in-use by another pod"
            )
        return None

    def events_to_register(self) -> Sequence[ClusterEvent]:
        return (
            ClusterEvent("Pod", ActionType.DELETE, lambda pod, old, new: bool(old.volume_claims)),
            ClusterEvent("Node", ActionType.ADD),
            ClusterEvent(PersistentVolumeClaim.kind, ActionType.ADD),
        )


@dataclass
class _ClaimUsers:
    namespace: str
    claims: frozenset[str]
    count: int = 0

    def includes(self, pod: Pod) -> bool:
        return pod.namespace == self.namespace and not self.claims.isdisjoint(pod.volume_claims)

    def clone(self) -> _ClaimUsers:
        return replace(self)


class NodeVolumeLimits(PreFilterPlugin, FilterPlugin):
    """Limits come from CSINode objects, which are not read. So no node has one."""

    name = "NodeVolumeLimits"

    def pre_filter(self, state: CycleState, pod: Pod, nodes: Sequence[NodeInfo]) -> Status | None:
        return None if pod.volume_claims else Status.skip()

    def filter(self, state: CycleState, pod: Pod, node_info: NodeInfo) -> None:
        return None

    def events_to_register(self) -> Sequence[ClusterEvent]:
        return ()


class VolumeZone(PreFilterPlugin, FilterPlugin):
    name = "VolumeZone"

    def _topologies(self, pod: Pod) -> list[tuple[str, list[str]]] | Status:
        informers, found = self.handle.informers, []
        for name in pod.volume_claims:
            claim = informers.get(PersistentVolumeClaim, f"{pod.namespace}/{name}")
            if claim and claim.volume_name:
                volume = informers.get(PersistentVolume, claim.volume_name)
                if volume is None:
                    return Status.unresolvable(f'persistentvolume "{claim.volume_name}" not found')
                found += [
                    (key, value.split("__")) for key, value in volume.labels.items() if key in _CURRENT_LABELS
                ]
        return found

    def pre_filter(self, state: CycleState, pod: Pod, nodes: Sequence[NodeInfo]) -> Status | None:
        topologies = self._topologies(pod)
        if isinstance(topologies, Status):
            return topologies
        return None if topologies else Status.skip()

    def filter(self, state: CycleState, pod: Pod, node_info: NodeInfo) -> Status | None:
        topologies, labels = self._topologies(pod), node_info.node.labels
        if isinstance(topologies, Status):
            return topologies
        if any(key in labels for key in _CURRENT_LABELS) and any(
            labels.get(key, labels.get(_CURRENT_LABELS[key])) not in values for key, values in topologies
        ):
            return Status.unresolvable("node(s) had no available volume zone")
        return None

    def events_to_register(self) -> Sequence[ClusterEvent]:
        return STORAGE_EVENTS


class DynamicResources(Configured[None]):
    """Each phase after PreFilter looks for the pod's claims in the state, and finds none."""

    name = "DynamicResources"

    @staticmethod
    def read_settings(args: Field) -> None:
        timeout = args.only("filterTimeout")["filterTimeout"]
        if not re.fullmatch(r"0|((\d+(\.\d*)?|\.\d+)([nuµm]?s|m|h))+", timeout.text("0")):
            raise timeout.invalid("must be a duration like 10s or 1m30s")

    def pre_enqueue(self, pod: Pod) -> None:
        return None

    def pre_filter(self, state: CycleState, pod: Pod, nodes: Sequence[NodeInfo]) -> Status:
        state.write(self.name, ())
        return _not_modelled(pod, "spec.resourceClaims") or Status.skip()

    def filter(self, state: CycleState, pod: Pod, node_info: NodeInfo) -> None:
        require(state, self.name)

    def post_filter(self, state: CycleState, pod: Pod, statuses: NodeStatuses) -> Status:
        if pod.unmodelled:
            return Status.unresolvable()
        # Where an earlier PreFilter stopped the pod, the real message too ends in "not found".
        require(state, self.name)
        return Status.unschedulable("no new claims to deallocate")

    def reserve(self, state: CycleState, pod: Pod, node_name: str) -> None:
        require(state, self.name)

    def unreserve(self, state: CycleState, pod: Pod, node_name: str) -> None:
        return None

    def pre_bind(self, state: CycleState, pod: Pod, node_name: str) -> None:
        require(state, self.name)

    def events_to_register(self) -> Sequence[ClusterEvent]:
        return ()
