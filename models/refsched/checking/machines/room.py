"""Which pods have room, worked out without the scheduler's plugins."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from refsched.api.objects import Node, Pod, PodGroup
from refsched.plugins.coscheduling import group_key
from refsched.plugins.volcano_devices import VGPU_SHARES


def overdrawn(node: Node, pods: Sequence[Pod]) -> list[str]:
    """The resources of which `pods` together ask more than the node has."""
    names = sorted({name for pod in pods for name in pod.requests if name not in VGPU_SHARES})
    return [
        name
        for name in names
        if sum(pod.requests.get(name, 0) for pod in pods) > node.allocatable.get(name, 0)
    ]


def fits(pod: Pod, node: Node, others: Sequence[Pod]) -> bool:
    is_open = not node.unschedulable and pod.tolerates_node(node) and pod.selects_node(node)
    return is_open and not overdrawn(node, [*others, pod])


def ready_gangs(pods: Sequence[Pod], groups: Iterable[PodGroup]) -> Iterator[list[Pod]]:
    """The pending members of each gang that has some, and that is large enough to be tried."""
    for group in groups:
        members = [pod for pod in pods if group_key(pod) == group.key and not pod.scheduling_gates]
        if len(members) >= group.min_member and (pending := [pod for pod in members if not pod.node_name]):
            yield pending


def schedulable(
    pending: Sequence[Pod],
    nodes: Sequence[Node],
    groups: Iterable[PodGroup] | None,
    bound: Sequence[Pod],
    promised: Sequence[tuple[str, Pod]],
) -> list[Pod]:
    """The pending pods that surely could run. `groups` is None where the profile knows no gangs.

    `promised` are the pods that wait at Permit or are nominated, each with its node. A gang counts only if
    its pending members are alike.
    """
    placed = [*((pod.node_name, pod) for pod in bound), *promised]

    def room_for(pods: Sequence[Pod]) -> bool:
        taken = [(name, other) for name, other in placed if other.uid not in {pod.uid for pod in pods}]
        for pod in pods:
            node = next(
                (
                    each
                    for each in nodes
                    if fits(pod, each, [other for name, other in taken if name == each.name])
                ),
                None,
            )
            if node is None:
                return False
            taken.append((node.name, pod))
        return True

    ready = [pod for pod in pending if not pod.scheduling_gates]
    found = [pod for pod in ready if (groups is None or not group_key(pod)) and room_for([pod])]
    for members in ready_gangs([*pending, *bound], groups or ()):
        alike = all(
            (pod.requests, pod.node_selector, pod.tolerations)
            == (members[0].requests, members[0].node_selector, members[0].tolerations)
            for pod in members
        )
        if alike and room_for(members):
            found += members
    return found
