"""Runs one profile's plugins at each extension point. A method that returns None has succeeded."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from racecheck import UsageError, watch
from refsched.api.objects import Node, Pod
from refsched.framework.cycle_state import CycleState, StateNotFoundError
from refsched.framework.events import WILDCARD, ActionType, ClusterEvent
from refsched.framework.handle import Handle
from refsched.framework.interfaces import MAX_NODE_SCORE, NodeScore, PostFilterResult, PreFilterResult
from refsched.framework.node_info import NodeInfo
from refsched.framework.observer import Observer, observed
from refsched.framework.status import Code, NodeStatuses, Status
from refsched.framework.waiting import WaitingPod
from refsched.queue.entry import QueuedPodInfo

Method = Callable[..., Any]
Methods = tuple[tuple[str, Method], ...]
NodeFilter = Callable[[NodeInfo], Status | None]


@dataclass(frozen=True)
class PreFiltered:
    """`node_names` is None for all nodes; `narrowed_by` are the plugins that gave names."""

    status: Status | None
    node_names: frozenset[str] | None = None
    narrowed_by: tuple[str, ...] = ()


@dataclass(frozen=True)
class Scores:
    """Weighted scores. Each list is in the order of `nodes`."""

    nodes: list[str]
    by_plugin: dict[str, list[int]]
    totals: list[int]


def _failure(plugin: str, answer: object) -> Status | None:
    if answer is None:
        return None
    if not isinstance(answer, Status):
        raise UsageError(f"plugin {plugin} returned {answer!r}; return None for success, or a Status")
    return None if answer.code is Code.SUCCESS else answer.with_plugin(plugin)


def _call(method: Method, *arguments: object) -> Any:
    try:
        return method(*arguments)
    except StateNotFoundError as error:
        return Status.error(str(error))


def _error(context: str, cause: Status) -> Status:
    return Status(Code.ERROR, (f"{context}: {cause.message}",), cause.plugin)


class Framework:
    def __init__(
        self,
        handle: Handle,
        plugins: Mapping[str, Any],
        order: Mapping[str, Sequence[str]],
        weights: Mapping[str, int],
        observer: Observer | None = None,
    ) -> None:
        self.handle = handle
        self.plugins = plugins
        self.order = order
        self.weights = weights

        def methods(point: str, name: str, title: str = "") -> Methods:
            title = title or name.title().replace("_", "")
            found = [
                (each, getattr(plugins[each], name)) for each in order[point] if hasattr(plugins[each], name)
            ]
            return tuple(
                (each, observed(call, each, title, observer) if observer else call) for each, call in found
            )

        self._pre_enqueue = methods("preEnqueue", "pre_enqueue")
        self.less: Callable[[QueuedPodInfo, QueuedPodInfo], bool] = methods("queueSort", "less", "QueueSort")[
            0
        ][1]
        self._pre_filter = methods("preFilter", "pre_filter")
        self._add_pod = methods("preFilter", "add_pod")
        self._remove_pod = methods("preFilter", "remove_pod")
        self._filter = methods("filter", "filter")
        self._post_filter = methods("postFilter", "post_filter")
        self._pre_score = methods("preScore", "pre_score")
        self._score = methods("score", "score")
        self._normalize_score = methods("score", "normalize_score")
        self._reserve = methods("reserve", "reserve")
        self._unreserve = methods("reserve", "unreserve")
        self._permit = methods("permit", "permit")
        self._pre_bind = methods("preBind", "pre_bind")
        self._bind = methods("bind", "bind")
        self._post_bind = methods("postBind", "post_bind")
        can_reject = ("preEnqueue", "preFilter", "filter", "reserve", "permit")
        self.events = {
            name: _registered_events(plugins[name]) for point in can_reject for name in order[point]
        }

    def run_pre_enqueue_plugins(self, pod: Pod, first: str = "") -> Status | None:
        """`first` is the plugin that gated the pod last time."""
        for name, method in sorted(self._pre_enqueue, key=lambda each: each[0] != first):
            if status := _failure(name, method(pod)):
                return status
        return None

    def run_pre_filter_plugins(self, state: CycleState, pod: Pod, nodes: Sequence[NodeInfo]) -> PreFiltered:
        skipped: list[str] = []
        narrowed_by: list[str] = []
        names: frozenset[str] | None = None
        refusal: Status | None = None
        for name, method in self._pre_filter:
            answer = _call(method, state, pod, nodes)
            if isinstance(answer, PreFilterResult):
                narrowed_by = sorted([*narrowed_by, name])
                names = (
                    frozenset(answer.node_names) if names is None else names & frozenset(answer.node_names)
                )
                if not names:
                    listed = f"plugin(s) [{' '.join(narrowed_by)}] simultaneously"
                    which = listed if len(narrowed_by) > 1 else f"plugin {name}"
                    refusal = Status.unresolvable(f"node(s) didn't satisfy {which}")
                    break
            elif (status := _failure(name, answer)) is None:
                continue
            elif status.code is Code.SKIP:
                skipped.append(name)
            else:
                is_refusal = status.code in (Code.UNSCHEDULABLE, Code.UNSCHEDULABLE_AND_UNRESOLVABLE)
                refusal = status if is_refusal else _error(f'running PreFilter plugin "{name}"', status)
                # After a plain Unschedulable the rest still run: preemption needs their state.
                if status.code is not Code.UNSCHEDULABLE:
                    break
        state.skip_filter_plugins = frozenset(skipped)
        return PreFiltered(refusal, names, tuple(narrowed_by))

    def run_add_pod(self, state: CycleState, pod: Pod, added: Pod, node_info: NodeInfo) -> Status | None:
        return self._run_extension(self._add_pod, "AddPod", state, pod, added, node_info)

    def run_remove_pod(self, state: CycleState, pod: Pod, removed: Pod, node_info: NodeInfo) -> Status | None:
        return self._run_extension(self._remove_pod, "RemovePod", state, pod, removed, node_info)

    def _run_extension(
        self, methods: Methods, title: str, state: CycleState, *arguments: object
    ) -> Status | None:
        for name, method in methods:
            if name not in state.skip_filter_plugins and (
                status := _failure(name, _call(method, state, *arguments))
            ):
                return _error(f'running {title} on PreFilter plugin "{name}"', status)
        return None

    def node_filter(self, state: CycleState, pod: Pod) -> NodeFilter:
        """Runs the Filter plugins on a node, without regard to nominated pods."""
        skipped = state.skip_filter_plugins
        methods = tuple(each for each in self._filter if each[0] not in skipped)

        def run(node_info: NodeInfo) -> Status | None:
            for name, method in methods:
                try:
                    answer = method(state, pod, node_info)
                except StateNotFoundError as error:
                    answer = Status.error(str(error))
                if answer is not None and (status := _failure(name, answer)):
                    return status if status.is_rejected else _error(f'running "{name}" filter plugin', status)
            return None

        return run

    def run_filter_plugins_with_nominated_pods(
        self, state: CycleState, pod: Pod, node_info: NodeInfo
    ) -> Status | None:
        """The pod must fit both with the node's nominees and without: they may never arrive."""
        nominees = [
            each
            for each in self.handle.nominator.nominated_pods_for_node(node_info.name)
            if each.priority >= pod.priority and each.uid != pod.uid
        ]
        if nominees:
            crowded, cloned = node_info.clone(), state.clone()
            for nominee in nominees:
                crowded.add_pod(nominee)
                if status := self.run_add_pod(cloned, pod, nominee, crowded):
                    return status
            if status := self.node_filter(cloned, pod)(crowded):
                return status
        return self.node_filter(state, pod)(node_info)

    def run_post_filter_plugins(
        self, state: CycleState, pod: Pod, statuses: NodeStatuses
    ) -> tuple[PostFilterResult | None, str]:
        """The nomination, if a plugin changed it, and what to add to the pod's message."""
        kept: PostFilterResult | None = None
        reasons: list[str] = []
        for name, method in self._post_filter:
            answer = _call(method, state, pod, statuses)
            result = answer if isinstance(answer, PostFilterResult) else None
            status = _failure(name, result.status if result else answer)
            if status is None:
                return result, ""
            if not status.is_rejected:
                return None, status.message
            if status.code is Code.UNSCHEDULABLE_AND_UNRESOLVABLE:
                return result, status.message
            kept = result or kept
            reasons += status.reasons
        return kept, ", ".join(reasons)

    def run_pre_score_plugins(self, state: CycleState, pod: Pod, nodes: Sequence[NodeInfo]) -> Status | None:
        skipped = []
        for name, method in self._pre_score:
            if status := _failure(name, _call(method, state, pod, nodes)):
                if status.code is not Code.SKIP:
                    return _error(f'running PreScore plugin "{name}"', status)
                skipped.append(name)
        state.skip_score_plugins = frozenset(skipped)
        return None

    def run_score_plugins(self, state: CycleState, pod: Pod, nodes: Sequence[NodeInfo]) -> Scores | Status:
        skipped = state.skip_score_plugins
        methods = [each for each in self._score if each[0] not in skipped]
        # One list for each name: a plugin that was loaded twice shares its list with itself.
        lists: dict[str, list[Any]] = {name: [None] * len(nodes) for name, _ in methods}
        columns = tuple((name, method, lists[name]) for name, method in methods)
        failures: list[Status | None] = [None] * len(nodes)

        def score(index: int) -> bool:
            node_info = nodes[index]
            node_name = node_info.node.name
            for name, method, column in columns:
                try:
                    answer = method(state, pod, node_info)
                except StateNotFoundError as error:
                    answer = Status.error(str(error))
                if type(answer) is not int:
                    if not isinstance(answer, Status):
                        raise UsageError(
                            f"plugin {name} scored {answer!r}; return an int, or a Status for an error"
                        )
                    failures[index] = _error(f'running Score plugins: plugin "{name}" failed with', answer)
                    return True
                column[index] = NodeScore(node_name, answer)
            return False

        self.handle.parallelizer.until(len(nodes), score, "Score worker")
        if failure := next(filter(None, failures), None) or self._normalize(state, pod, lists):
            return failure
        return self._weigh([each.node.name for each in nodes], [name for name, _ in methods], lists)

    def _normalize(self, state: CycleState, pod: Pod, lists: Mapping[str, list[NodeScore]]) -> Status | None:
        methods = [each for each in self._normalize_score if each[0] in lists]
        failures: list[Status | None] = [None] * len(methods)
        for name, _ in methods:
            watch(lists[name], f"scores of {name}", deep=True)

        def normalize(index: int) -> bool:
            name, method = methods[index]
            if status := _failure(name, _call(method, state, pod, lists[name])):
                failures[index] = _error(
                    f'running Normalize on Score plugins: plugin "{name}" failed with', status
                )
            return status is not None

        self.handle.parallelizer.until(len(methods), normalize, "NormalizeScore worker")
        return next(filter(None, failures), None)

    def _weigh(
        self, nodes: list[str], names: list[str], lists: Mapping[str, list[NodeScore]]
    ) -> Scores | Status:
        weighted: dict[str, list[int]] = {}
        for name, scores in lists.items():
            values, weight = [each.score for each in scores], self.weights[name]
            for value in min(values), max(values):
                if not 0 <= value <= MAX_NODE_SCORE:
                    return Status.error(
                        f'applying score defaultWeights on Score plugins: plugin "{name}" returns an invalid'
                        f" score {value}, it should in the range of [0, {MAX_NODE_SCORE}] after normalizing"
                    ).with_plugin(name)
            weighted[name] = values if weight == 1 else [value * weight for value in values]
        totals = list(map(sum, zip(*(weighted[name] for name in names), strict=True)))
        return Scores(nodes, weighted, totals or [0] * len(nodes))

    def run_reserve_plugins(self, state: CycleState, pod: Pod, node_name: str) -> Status | None:
        return self._run_until_failure(self._reserve, "Reserve", state, pod, node_name)

    def run_unreserve_plugins(self, state: CycleState, pod: Pod, node_name: str) -> None:
        for _, method in reversed(self._unreserve):
            _call(method, state, pod, node_name)
        self.handle.waiting_pods.rolling_back.delete(pod.uid)

    def run_permit_plugins(self, state: CycleState, pod: Pod, node_name: str) -> WaitingPod | Status | None:
        """A pod that has to wait is registered before this returns, so no later Allow can miss it."""
        timeouts = {}
        for name, method in self._permit:
            if status := _failure(name, _call(method, state, pod, node_name)):
                if status.code is not Code.WAIT:
                    return status if status.is_rejected else _error(f'running Permit plugin "{name}"', status)
                timeouts[name] = status.timeout
        if not timeouts:
            return None
        waiting = WaitingPod(pod, timeouts, self.handle.clock)
        self.handle.waiting_pods.add(waiting)
        return waiting

    def wait_on_permit(self, waiting: WaitingPod) -> Status | None:
        verdict = waiting.wait()
        if not verdict.is_success:
            self.handle.waiting_pods.rolling_back.store(waiting.pod.uid, waiting.pod)
        self.handle.waiting_pods.remove(waiting.pod.uid)
        return None if verdict.is_success else verdict

    def run_pre_bind_plugins(self, state: CycleState, pod: Pod, node_name: str) -> Status | None:
        return self._run_until_failure(self._pre_bind, "PreBind", state, pod, node_name)

    def run_bind_plugins(self, state: CycleState, pod: Pod, node_name: str) -> Status | None:
        for name, method in self._bind:
            status = _failure(name, _call(method, state, pod, node_name))
            if status is None or status.is_rejected:
                return status
            if status.code is not Code.SKIP:
                return _error(f'running Bind plugin "{name}"', status)
        return Status.error("every Bind plugin skipped the pod")

    def run_post_bind_plugins(self, state: CycleState, pod: Pod, node_name: str) -> None:
        for _, method in self._post_bind:
            _call(method, state, pod, node_name)

    def _run_until_failure(self, methods: Methods, title: str, *arguments: object) -> Status | None:
        for name, method in methods:
            if status := _failure(name, _call(method, *arguments)):
                return status if status.is_rejected else _error(f'running {title} plugin "{name}"', status)
        return None


def _registered_events(plugin: Any) -> tuple[ClusterEvent, ...]:
    events = tuple(plugin.events_to_register()) if hasattr(plugin, "events_to_register") else (WILDCARD,)

    def hears(action: ActionType) -> bool:
        return any(each.resource == Node.kind and each.action & action for each in events)

    # A new node often becomes usable only when its not-ready taint goes.
    if hears(ActionType.ADD) and not hears(ActionType.UPDATE_NODE_TAINT):
        return (*events, ClusterEvent(Node.kind, ActionType.UPDATE_NODE_TAINT))
    return events
