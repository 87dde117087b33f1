"""Finds the nodes that fit a pod, and chooses among them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress

from racecheck import Atomic
from refsched.api.objects import Pod
from refsched.framework.cycle_state import CycleState
from refsched.framework.node_info import NodeInfo
from refsched.framework.runtime import Framework, Scores
from refsched.framework.status import Code, NodeStatuses, Status, unavailable

MIN_NODES_TO_FIND = 100
NO_NODES = "no nodes available to schedule pods"


def num_feasible_nodes_to_find(node_count: int, percentage: int) -> int:
    """A percentage of 0 adapts: from half of a small cluster to a twentieth of a large one."""
    if node_count < MIN_NODES_TO_FIND:
        return node_count
    share = percentage or max(5, 50 - node_count // 125)
    return max(MIN_NODES_TO_FIND, node_count * share // 100)


@dataclass
class Attempt:
    """One scheduling cycle, up to and including Permit. It failed if it has a `message`.

    `best` are the nodes tied for the highest score, and `node_name` the one drawn from them. `nominated` is
    None where the pod's nomination was left alone, and empty where it was cleared.
    """

    pod: Pod
    feasible: list[str] = field(default_factory=list)
    refusals: NodeStatuses = field(default_factory=NodeStatuses)
    scores: Scores | None = None
    best: list[str] = field(default_factory=list)
    node_name: str | None = None
    message: str | None = None
    nominated: str | None = None
    victims: tuple[Pod, ...] = ()
    rejections: list[Status] = field(default_factory=list)  # one for each plugin that has to hear of events

    def fail(self, status: Status) -> None:
        """For a failure that is not about finding a node. It takes the pod's nomination away."""
        self.message = (
            unavailable(1, ", ".join(f"1 {each}" for each in sorted(status.reasons)))
            if status.is_rejected
            else status.message
        )
        self.rejections = [status] if status.is_rejected else []
        self.nominated = ""


class Algorithm:
    """Belongs to the scheduling thread. `percentages` is percentageOfNodesToScore, by profile."""

    def __init__(self, percentages: Mapping[str, int]) -> None:
        self._percentages = percentages
        self._next_start = 0

    def place(self, framework: Framework, state: CycleState, pod: Pod) -> Attempt:
        attempt = Attempt(pod)
        if not framework.handle.snapshot.nodes:
            attempt.fail(Status.error(NO_NODES))
            return attempt
        feasible = self._find_feasible(framework, state, attempt)
        if isinstance(feasible, Status):
            attempt.fail(feasible)
        elif feasible:
            attempt.feasible = [each.node.name for each in feasible]
            self._choose(framework, state, attempt, feasible)
        else:
            result, addition = framework.run_post_filter_plugins(state, pod, attempt.refusals)
            if addition:
                attempt.message = f"{attempt.message} {addition}"
            if result:
                attempt.nominated, attempt.victims = result.nominated_node_name, result.victims
        return attempt

    def _find_feasible(
        self, framework: Framework, state: CycleState, attempt: Attempt
    ) -> list[NodeInfo] | Status:
        """Where none fits, the attempt gets its message. A status is an error."""
        pod, snapshot, refusals = attempt.pod, framework.handle.snapshot, attempt.refusals
        nodes = all_nodes = snapshot.nodes
        before = framework.run_pre_filter_plugins(state, pod, nodes)
        if before.status and not before.status.is_rejected:
            return before.status
        rejections = [Status.unresolvable().with_plugin(name) for name in before.narrowed_by]
        if before.status:
            refusals.absent = before.status
            attempt.rejections = [*rejections, before.status]
            attempt.message = unavailable(len(nodes), before.status.message)
            return []
        if nominated := snapshot.get(pod.nominated_node_name):
            found = self._filter(framework, state, attempt, [nominated])
            if found and not isinstance(found, Status):
                return found
        if before.node_names is not None:
            nodes = [node for name in sorted(before.node_names) if (node := snapshot.get(name))]
            refusals.absent = Status.unresolvable(
                f"node(s) didn't satisfy plugin(s) [{' '.join(before.narrowed_by)}]"
            )
        found = self._filter(framework, state, attempt, nodes)
        if isinstance(found, Status):
            return found
        self._next_start = (self._next_start + len(found) + len(refusals.explicit)) % len(all_nodes)
        if not found:
            by_plugin = {
                (each.plugin, each.code is Code.PENDING): each for each in refusals.explicit.values()
            }
            attempt.rejections = [*rejections, *by_plugin.values()]
            attempt.message = refusals.summary(len(all_nodes))
        return found

    def _filter(
        self, framework: Framework, state: CycleState, attempt: Attempt, nodes: Sequence[NodeInfo]
    ) -> list[NodeInfo] | Status:
        pod, count, start = attempt.pod, len(nodes), self._next_start
        percentage = self._percentages[framework.handle.profile_name]
        wanted = num_feasible_nodes_to_find(count, percentage) if framework.order["score"] else 1
        nominations = framework.handle.nominator.nominations()
        run_filters = framework.node_filter(state, pod)
        results: list[NodeInfo | Status | None] = [None] * count
        found = Atomic(0)

        def check(index: int) -> bool:
            node_info = nodes[(start + index) % count]
            if nominations and node_info.name in nominations:
                status = framework.run_filter_plugins_with_nominated_pods(state, pod, node_info)
            else:
                status = run_filters(node_info)
            # The counter orders the workers, so it is left alone where it cannot stop them.
            if status is None and wanted < count and found.add(1) > wanted:
                return True
            results[index] = status or node_info
            return status is not None and status.code is Code.ERROR

        framework.handle.parallelizer.until(count, check, "Filter worker")
        feasible = []
        for index in compress(range(count), results):
            result = results[index]
            if isinstance(result, NodeInfo):
                feasible.append(result)
            elif result:
                if result.code is Code.ERROR:
                    return result
                attempt.refusals.explicit[nodes[(start + index) % count].node.name] = result
        return feasible

    def _choose(
        self, framework: Framework, state: CycleState, attempt: Attempt, nodes: list[NodeInfo]
    ) -> None:
        if len(nodes) == 1:
            attempt.best = attempt.feasible
        else:
            pod = attempt.pod
            scores = framework.run_pre_score_plugins(state, pod, nodes) or framework.run_score_plugins(
                state, pod, nodes
            )
            if isinstance(scores, Status):
                attempt.fail(scores)
                return
            highest = max(scores.totals)
            attempt.scores = scores
            attempt.best = [
                name for name, total in zip(scores.nodes, scores.totals, strict=True) if total == highest
            ]
        attempt.node_name = framework.handle.random.choice(sorted(attempt.best))
