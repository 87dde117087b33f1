"""A clone and its original do not see each other's changes."""

from dataclasses import dataclass
from typing import Self

from refsched.api.objects import Node
from refsched.api.resources import CPU
from refsched.checking.proofs.current.resources import pod_asking
from refsched.framework.cycle_state import CycleState
from refsched.framework.node_info import NodeInfo


def node_info_clones_are_independent(held: int, added: int, removes: bool, changes_clone: bool) -> bool:
    """Adding a pod, removing one or writing to the totals of a NodeInfo or its clone leaves the other alone.

    pre: held >= 0 and added >= 0
    post: _
    """
    pod = pod_asking("held", held)
    original = NodeInfo(Node(name="node"), pod)
    clone = original.clone()
    changed, other = (clone, original) if changes_clone else (original, clone)
    for totals in (changed.requested, changed.non_zero_requested):
        assert isinstance(totals, dict)
        totals[CPU] += added
    if removes:
        changed.remove_pod(pod)
    else:
        changed.add_pod(pod_asking("added", added))
    return [each.name for each in other.pods] == ["held"] and (
        other.requested[CPU] == other.non_zero_requested[CPU] == held
    )


@dataclass
class _Count:
    value: int

    def clone(self) -> Self:
        return type(self)(self.value)


def cycle_state_clones_are_independent(first: int, second: int, changes_clone: bool) -> bool:
    """Changing, replacing, deleting or adding a value in a CycleState or its clone leaves the other alone.

    post: _
    """
    keys = ("changed", "replaced", "deleted")
    original = CycleState()
    for key in keys:
        original.write(key, _Count(first))
    clone = original.clone()
    changed, other = (clone, original) if changes_clone else (original, clone)
    changed.read("changed").value = second
    changed.write("replaced", _Count(second))
    changed.delete("deleted")
    changed.write("added", _Count(second))
    return other.get("added") is None and all(other.read(key).value == first for key in keys)
