"""Finds each of a pod's claims a volume that the node can reach, and binds them before the pod.

No controller runs here, so PreBind also does the part of the volume controller and of the provisioner.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from racecheck import RWLock
from refsched.api.fields import Field
from refsched.api.labels import NodeAffinity, NodeSelectorTerm, Requirement
from refsched.api.objects import Node, PersistentVolume, PersistentVolumeClaim, Pod, StorageClass
from refsched.cluster.api_server import ApiError
from refsched.framework.cycle_state import CycleState, require
from refsched.framework.events import ActionType, ClusterEvent
from refsched.framework.handle import Handle
from refsched.framework.node_info import NodeInfo
from refsched.framework.status import Status
from refsched.plugins.configured import Configured

STATE_KEY = "VolumeBinding"
NO_PROVISIONER = "kubernetes.io/no-provisioner"
# A claim with the volume chosen for it, or with None if one is to be provisioned.
Bindings = tuple[tuple[PersistentVolumeClaim, PersistentVolume | None], ...]
T = TypeVar("T", PersistentVolume, PersistentVolumeClaim)


@dataclass
class VolumeState:
    """Every clone of the CycleState shares this very object, so the lock has to be inside it."""

    bound: tuple[PersistentVolumeClaim, ...] = ()
    unbound: tuple[PersistentVolumeClaim, ...] = ()
    volumes: tuple[PersistentVolume, ...] = ()
    bindings_by_node: dict[str, Bindings] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=lambda: threading.Lock())

    def clone(self) -> Self:
        return self


def _suits(volume: PersistentVolume, claim: PersistentVolumeClaim) -> bool:
    if volume.capacity < claim.request or volume.volume_mode != claim.volume_mode:
        return False
    if volume.deletion_timestamp is not None or volume.storage_class != claim.storage_class:
        return False
    return volume.claim == claim.key or (
        not volume.claim
        and volume.phase == "Available"
        and claim.selector.matches(volume.labels)
        and set(claim.access_modes) <= set(volume.access_modes)
    )


def _best_volume(
    claim: PersistentVolumeClaim, volumes: Sequence[PersistentVolume], node: Node
) -> PersistentVolume | None:
    suitable = [each for each in volumes if _suits(each, claim)]
    promised = [each for each in suitable if each.claim]
    reachable = (
        each for each in promised[:1] or suitable if each.node_affinity.admits(node.name, node.labels)
    )
    return min(reachable, key=lambda each: each.capacity, default=None)


class VolumeBinding(Configured[int]):
    name = "VolumeBinding"

    def __init__(self, args: Mapping[str, Any], handle: Handle) -> None:
        super().__init__(args, handle)
        self._lock = RWLock()
        # Reserved objects by UID. Each stands in for the informer's copy until that changes.
        self._assumed: dict[str, Any] = {}

    @staticmethod
    def read_settings(args: Field) -> int:
        if list(args.only("bindTimeoutSeconds", "shape")["shape"]):
            raise args["shape"].error("needs the feature gate StorageCapacityScoring, which is off")
        return args["bindTimeoutSeconds"].integer(600, 0, 2**63 - 1)

    def _latest(self, stored: T) -> T:
        with self._lock.read():
            assumed: T = self._assumed.get(stored.uid, stored)
        return assumed if assumed.resource_version == stored.resource_version else stored

    def _class_of(self, claim: PersistentVolumeClaim) -> StorageClass | None:
        return self.handle.informers.get(StorageClass, claim.storage_class)

    def pre_filter(self, state: CycleState, pod: Pod, nodes: Sequence[NodeInfo]) -> Status | None:
        claims = []
        for name in dict.fromkeys(pod.volume_claims):
            claim = self.handle.informers.get(PersistentVolumeClaim, f"{pod.namespace}/{name}")
            if claim is None:
                return Status.unresolvable(f'persistentvolumeclaim "{name}" not found')
            if claim.phase == "Lost":
                return Status.unresolvable(
                    f'persistentvolumeclaim "{name}" bound to non-existent'
                    f' persistentvolume "{claim.volume_name}"'
                )
            if claim.deletion_timestamp is not None:
                return Status.unresolvable(f'persistentvolumeclaim "{name}" is being deleted')
            claims.append(self._latest(claim))
        if not claims:
            state.write(STATE_KEY, VolumeState())
            return Status.skip()
        unbound = sorted((each for each in claims if not each.volume_name), key=lambda each: each.request)
        if not all(kind and kind.waits_for_consumer for kind in map(self._class_of, unbound)):
            return Status.unresolvable("pod has unbound immediate PersistentVolumeClaims")
        volumes = tuple(map(self._latest, self.handle.informers.all(PersistentVolume))) if unbound else ()
        state.write(
            STATE_KEY,
            VolumeState(tuple(each for each in claims if each.volume_name), tuple(unbound), volumes),
        )
        return None

    def filter(self, state: CycleState, pod: Pod, node_info: NodeInfo) -> Status | None:
        data: VolumeState = require(state, STATE_KEY)
        node = node_info.node
        reasons = self._bound_conflict(data, node)
        bindings = self._find_bindings(data, node)
        if bindings is None:
            return Status.unresolvable(*reasons, "node(s) didn't find available persistent volumes to bind")
        if reasons:
            return Status.unresolvable(*reasons)
        self.record(state, data, node.name, bindings)
        return None

    def record(self, state: CycleState, data: VolumeState, node_name: str, bindings: Bindings) -> None:
        """Runs on Filter workers. Later phases read without the lock, once the workers have been joined."""
        with data.lock:
            data.bindings_by_node[node_name] = bindings

    def _bound_conflict(self, data: VolumeState, node: Node) -> list[str]:
        for claim in data.bound:
            volume = self.handle.informers.get(PersistentVolume, claim.volume_name)
            if volume is None:
                return ["node(s) unavailable due to one or more pvc(s) bound to non-existent pv(s)"]
            if not volume.node_affinity.admits(node.name, node.labels):
                return ["node(s) didn't match PersistentVolume's node affinity"]
        return []

    def _find_bindings(self, data: VolumeState, node: Node) -> Bindings | None:
        bindings, free = [], data.volumes
        for claim in data.unbound:
            volume = None if claim.selected_node else _best_volume(claim, free, node)
            if volume is None and not self._can_provision(claim, node):
                return None
            free = tuple(each for each in free if each is not volume)
            bindings.append((claim, volume))
        return tuple(bindings)

    def _can_provision(self, claim: PersistentVolumeClaim, node: Node) -> bool:
        kind = self._class_of(claim)
        return (
            kind is not None
            and claim.selected_node in ("", node.name)
            and kind.provisioner != NO_PROVISIONER
            and kind.allowed_topologies.admits(node.name, node.labels)
        )

    def pre_score(self, state: CycleState, pod: Pod, nodes: Sequence[NodeInfo]) -> Status:
        """Scoring by storage capacity is behind a feature gate that is off."""
        return Status.skip()

    def score(self, state: CycleState, pod: Pod, node_info: NodeInfo) -> int:
        return 0

    def _bindings(self, state: CycleState, node_name: str) -> Bindings:
        data: VolumeState = require(state, STATE_KEY)
        return data.bindings_by_node.get(node_name, ())

    def reserve(self, state: CycleState, pod: Pod, node_name: str) -> None:
        for claim, volume in self._bindings(state, node_name):
            assumed = replace(volume, claim=claim.key) if volume else replace(claim, selected_node=node_name)
            with self._lock.write():
                self._assumed[assumed.uid] = assumed

    def unreserve(self, state: CycleState, pod: Pod, node_name: str) -> None:
        for claim, volume in self._bindings(state, node_name):
            with self._lock.write():
                self._assumed.pop((volume or claim).uid, None)

    def pre_bind(self, state: CycleState, pod: Pod, node_name: str) -> Status | None:
        try:
            for claim, volume in self._bindings(state, node_name):
                self._bind(claim, volume, node_name)
        except ApiError as error:
            return Status.error(f"binding volumes: {error}")
        return None

    def _bind(self, claim: PersistentVolumeClaim, volume: PersistentVolume | None, node_name: str) -> None:
        api = self.handle.api
        if volume is None:
            volume = api.create(
                PersistentVolume(
                    name=f"pvc-{claim.uid}",
                    capacity=claim.request,
                    storage_class=claim.storage_class,
                    access_modes=claim.access_modes,
                    volume_mode=claim.volume_mode,
                    node_affinity=NodeAffinity(
                        (NodeSelectorTerm(names=(Requirement("metadata.name", "In", (node_name,)),)),)
                    ),
                    claim=claim.key,
                    phase="Bound",
                )
            )
        else:
            api.update(replace(volume, claim=claim.key, phase="Bound"))
        api.patch(claim, volume_name=volume.name, phase="Bound")

    def events_to_register(self) -> Sequence[ClusterEvent]:
        return STORAGE_EVENTS


STORAGE_EVENTS = (
    *(
        ClusterEvent(kind.kind, ActionType.ADD | ActionType.UPDATE)
        for kind in (StorageClass, PersistentVolume, PersistentVolumeClaim)
    ),
    ClusterEvent("Node", ActionType.ADD | ActionType.UPDATE_NODE_LABEL),
)
