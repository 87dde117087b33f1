"""Keeps pods off nodes whose taints they do not tolerate."""

from __future__ import annotations

from collections.abc import Sequence

from refsched.api.objects import Node, Pod
from refsched.framework.cycle_state import FAILED_TO_READ, CycleState, require
from refsched.framework.events import ActionType, ClusterEvent
from refsched.framework.interfaces import (
    FilterPlugin,
    NodeScore,
    PreScorePlugin,
    ScoreExtensions,
    ScorePlugin,
)
from refsched.framework.node_info import NodeInfo
from refsched.framework.scores import default_normalize_score
from refsched.framework.status import Status
from refsched.plugins.basic import is_same_pod

_KEY = "PreScoreTaintToleration"


class TaintToleration(FilterPlugin, PreScorePlugin, ScorePlugin, ScoreExtensions):
    name = "TaintToleration"

    def filter(self, state: CycleState, pod: Pod, node_info: NodeInfo) -> Status | None:
        node = node_info.node
        if node.taints and not pod.tolerates_node(node):
            return Status.unresolvable("node(s) had untolerated taint(s)")
        return None

    def pre_score(self, state: CycleState, pod: Pod, nodes: Sequence[NodeInfo]) -> None:
        state.write(_KEY, pod.tolerations)

    def score(self, state: CycleState, pod: Pod, node_info: NodeInfo) -> int:
        tolerations = require(state, _KEY, FAILED_TO_READ)
        count = 0
        for taint in node_info.node.taints:
            count += taint.effect == "PreferNoSchedule" and not any(
                each.tolerates(taint) for each in tolerations
            )
        return count

    def normalize_score(self, state: CycleState, pod: Pod, scores: list[NodeScore]) -> None:
        default_normalize_score(scores, reverse=True)

    def events_to_register(self) -> Sequence[ClusterEvent]:
        def became_tolerable(pod: Pod, old: Node | None, new: Node) -> bool:
            return pod.tolerates_node(new) and (old is None or not pod.tolerates_node(old))

        return (
            ClusterEvent("Node", ActionType.ADD | ActionType.UPDATE_NODE_TAINT, became_tolerable),
            ClusterEvent("Pod", ActionType.UPDATE_POD_TOLERATION, is_same_pod),
        )
