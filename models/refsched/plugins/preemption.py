"""Makes room for a pod by evicting pods of lower priority."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from racecheck import Atomic
from refsched.api.fields import Field
from refsched.api.objects import Pod, PodDisruptionBudget
from refsched.framework.cycle_state import CycleState
from refsched.framework.events import ActionType, ClusterEvent
from refsched.framework.handle import Handle
from refsched.framework.interfaces import PostFilterResult
from refsched.framework.node_info import NodeInfo
from refsched.framework.status import Code, NodeStatuses, Status
from refsched.plugins.configured import Configured
from refsched.plugins.eviction import Evictor


@dataclass(frozen=True)
class Candidate:
    """`victims` are in order of importance."""

    node_name: str
    victims: tuple[Pod, ...]
    violations: int

    def cost(self) -> tuple[float, ...]:
        first = self.victims[0]
        priorities = sum(each.priority + 2**31 for each in self.victims)
        return self.violations, first.priority, priorities, len(self.victims), -_importance(first)[1]


def _importance(pod: Pod) -> tuple[int, float]:
    """Lower is more important. A pod that has not started yet is the newest."""
    return -pod.priority, math.inf if pod.start_time is None else pod.start_time


def split_by_budgets(
    pods: Sequence[Pod], budgets: Sequence[PodDisruptionBudget]
) -> tuple[list[Pod], list[Pod]]:
    """The pods whose eviction, in this order, would overdraw a budget, and the others."""
    allowed = [budget.disruptions_allowed for budget in budgets]
    violating, others = list[Pod](), list[Pod]()
    for pod in pods:
        overdraws = False
        for index, budget in enumerate(budgets):
            if (
                pod.labels
                and budget.namespace == pod.namespace
                and budget.selector.requirements
                and budget.selector.matches(pod.labels)
                and pod.name not in budget.disrupted_pods
            ):
                allowed[index] -= 1
                overdraws |= allowed[index] < 0
        (violating if overdraws else others).append(pod)
    return violating, others


class DefaultPreemption(Configured[tuple[int, int]]):
    """Its settings are the share of nodes, and the least number, to find as candidates."""

    name = "DefaultPreemption"
    evictor_type: type[Evictor] = Evictor

    def __init__(self, args: Mapping[str, Any], handle: Handle) -> None:
        super().__init__(args, handle)
        self.evictor = self.evictor_type(handle, self.name)

    @staticmethod
    def read_settings(args: Field) -> tuple[int, int]:
        args.only("minCandidateNodesPercentage", "minCandidateNodesAbsolute")
        percentage = args["minCandidateNodesPercentage"].integer(10, 0, 100)
        absolute = args["minCandidateNodesAbsolute"].integer(100, low=0)
        if not percentage and not absolute:
            raise args.error("minCandidateNodesPercentage and minCandidateNodesAbsolute cannot both be 0")
        return percentage, absolute

    def pre_enqueue(self, pod: Pod) -> Status | None:
        if self.evictor.holds_back(pod):
            return Status.unresolvable("waiting for the preemption for this pod to be finished")
        return None

    def events_to_register(self) -> Sequence[ClusterEvent]:
        # Only so that a deletion reaches a pod that it gates. The plugins that rejected the pod decide.
        return (ClusterEvent("Pod", ActionType.DELETE, lambda pod, old, new: False),)

    def post_filter(self, state: CycleState, pod: Pod, statuses: NodeStatuses) -> PostFilterResult | Status:
        latest = self.handle.informers.get(Pod, pod.key)
        if latest is None:
            return Status.error(f'preemption: pod "{pod.name}" not found')
        if cause := self._ineligibility(latest, statuses):
            return Status.unschedulable(f"preemption: not eligible due to {cause}.")
        nodes = self.handle.snapshot.nodes
        hopeful = [each for each in nodes if statuses.get(each.name).code is Code.UNSCHEDULABLE]
        results = self._dry_run(state, latest, hopeful)
        if candidates := [each for each in results.values() if isinstance(each, Candidate)]:
            best = min(candidates, key=Candidate.cost)
            self.evictor.start(latest, best.node_name, best.victims)
            return PostFilterResult(best.node_name, best.victims)
        refusals = {name: each for name, each in results.items() if isinstance(each, Status)}
        if errors := [each.message for each in refusals.values() if each.code is Code.ERROR]:
            return Status.error(f"preemption: {errors[0]}")
        summary = NodeStatuses(refusals, Status.unresolvable("Preemption is not helpful for scheduling"))
        return PostFilterResult("", status=Status.unschedulable(f"preemption: {summary.summary(len(nodes))}"))

    def _ineligibility(self, pod: Pod, statuses: NodeStatuses) -> str | None:
        if pod.preemption_policy == "Never":
            return "preemptionPolicy=Never"
        nominated = self.handle.snapshot.get(pod.nominated_node_name)
        if nominated and statuses.get(nominated.name).code is not Code.UNSCHEDULABLE_AND_UNRESOLVABLE:
            for other in nominated.pods:
                if other.priority < pod.priority and other.preempted and other.deletion_timestamp is not None:
                    return "a terminating pod on the nominated node"
        return None

    def _dry_run(
        self, state: CycleState, pod: Pod, nodes: Sequence[NodeInfo]
    ) -> dict[str, Candidate | Status]:
        if not nodes:
            return {}
        percentage, absolute = self.settings
        wanted = min(len(nodes), max(absolute, len(nodes) * percentage // 100))
        offset = self.handle.random.randrange(len(nodes))
        rotated = [*nodes[offset:], *nodes[:offset]]
        budgets = self.handle.informers.all(PodDisruptionBudget)
        results: list[Candidate | Status | None] = [None] * len(nodes)
        found, has_harmless = Atomic(0), Atomic(False)

        def try_node(index: int) -> bool:
            result = results[index] = self.select_victims(state.clone(), pod, rotated[index].clone(), budgets)
            if isinstance(result, Status) or wanted == len(nodes):
                return False
            if not result.violations:
                has_harmless.store(True)
            return found.add(1) >= wanted and has_harmless.load()

        self.handle.parallelizer.until(len(nodes), try_node, "preemption worker")
        return {node.name: result for node, result in zip(rotated, results, strict=True) if result}

    def select_victims(
        self, state: CycleState, pod: Pod, node_info: NodeInfo, budgets: Sequence[PodDisruptionBudget]
    ) -> Candidate | Status:
        """Takes every lesser pod off the cloned node, then puts back as many as still leave room."""
        framework = self.handle.framework

        def remove(other: Pod) -> Status | None:
            node_info.remove_pod(other)
            return framework.run_remove_pod(state, pod, other, node_info)

        def refusal() -> Status | None:
            return framework.run_filter_plugins_with_nominated_pods(state, pod, node_info)

        lesser = sorted((each for each in node_info.pods if each.priority < pod.priority), key=_importance)
        if not lesser:
            return Status.unresolvable("No preemption victims found for incoming pod")
        if status := next(filter(None, map(remove, lesser)), None) or refusal():
            return status
        violating, others = split_by_budgets(lesser, budgets)
        victims, violations = [], 0
        for index, other in enumerate(violating + others):
            node_info.add_pod(other)
            if status := framework.run_add_pod(state, pod, other, node_info):
                return status
            if refusal():
                if status := remove(other):
                    return status
                victims.append(other)
                violations += index < len(violating)
        if not victims:
            return Status.error(f'expected at least one victim pod on node "{node_info.name}"')
        return Candidate(node_info.name, tuple(sorted(victims, key=_importance)), violations)
