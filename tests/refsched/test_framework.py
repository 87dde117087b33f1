"""What the framework does with each answer at each extension point."""

import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from racecheck import UsageError
from refsched import (
    PODS_TO_ACTIVATE,
    CycleState,
    Plugin,
    PreFilterResult,
    StateNotFoundError,
    Status,
    make_node,
    make_pod,
)
from refsched.framework.older_cycle_states import CallerLockedCycleState, InternalLockCycleState
from refsched.framework.parallelizer import Parallelizer, chunk_size
from refsched.framework.scores import divide, normalized, round_half_up
from refsched.scheduler.algorithm import num_feasible_nodes_to_find
from refsched.scheduler.inline import simulate
from refsched.scheduler.parts import Parts
from support.scheduling import inline, places, profile, settle, stored

CLUSTER = (make_node("a"), make_node("b"), make_pod("p"))
METHODS = (
    "pre_enqueue pre_filter filter pre_score normalize_score reserve unreserve permit pre_bind post_bind"
)


def answering(name="Mine", **answers):
    """A plugin at nearly every point that gives these answers, and otherwise succeeds."""
    answers = {**dict.fromkeys(METHODS.split()), "score": 0, **answers}
    return type(name, (Plugin,), {method: lambda *_, answer=each: answer for method, each in answers.items()})


def run(*plugins, objects=CLUSTER, **options):
    """The pod as it ends up, and the calls made of the given plugins."""
    calls, names = [], [each.name for each in plugins]

    def observe(call):
        if call.plugin in names and not call.ended:
            calls.append(call)

    with inline(objects, plugins=plugins, observer=observe, **options) as scheduler:
        scheduler.wait_until_idle()
        return stored(scheduler, "p"), list(calls)


def test_the_points_run_in_order_with_their_pod_and_node():
    pod, calls = run(answering())
    chosen = pod.node_name
    assert [(call.point, call.node) for call in calls] == [
        *[("PreEnqueue", None), ("PreFilter", None), ("Filter", "a"), ("Filter", "b"), ("PreScore", None)],
        *[("Score", "a"), ("Score", "b"), ("NormalizeScore", None), ("Reserve", chosen), ("Permit", chosen)],
        *[("PreBind", chosen), ("PostBind", chosen)],
    ]
    assert {call.pod.name for call in calls} == {"p"}


@pytest.mark.parametrize(("method", "skipped"), [("pre_filter", "Filter"), ("pre_score", "Score")])
def test_skip_turns_off_the_later_point(method, skipped):
    pod, calls = run(answering(**{method: Status.skip()}))
    assert pod.node_name
    assert skipped not in [call.point for call in calls]


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ({"pre_filter": Status.error("boom")}, 'running PreFilter plugin "Mine": boom'),
        ({"pre_filter": Status.unresolvable("no")}, "0/2 nodes are available: no. no new claims"),
        (
            {"pre_filter": PreFilterResult(frozenset())},
            "0/2 nodes are available: node(s) didn't satisfy plugin Mine.",
        ),
        ({"filter": Status.error("boom")}, 'running "Mine" filter plugin: boom'),
        ({"filter": Status.unschedulable("x", "y")}, "0/2 nodes are available: 2 x, 2 y. no new claims"),
        ({"score": Status.error("boom")}, 'running Score plugins: plugin "Mine" failed with: boom'),
        (
            {"score": 101},
            'applying score defaultWeights on Score plugins: plugin "Mine" returns an invalid score 101',
        ),
        ({"reserve": Status.error("boom")}, 'running Reserve plugin "Mine": boom'),
        ({"permit": Status.unschedulable("no")}, "0/1 nodes are available: 1 no."),
        ({"pre_bind": Status.error("boom")}, 'running PreBind plugin "Mine": boom'),
        ({"bind": Status.error("boom")}, 'running Bind plugin "Mine": boom'),
    ],
)
def test_a_failure_is_worded_as_by_kube_scheduler(answers, message):
    pod, _ = run(answering(**answers))
    assert not pod.node_name
    assert pod.message.startswith(message)


@pytest.mark.parametrize("method", ["reserve", "permit", "pre_bind", "bind"])
def test_every_plugin_is_unreserved_in_reverse(method):
    _, calls = run(answering("First", **{method: Status.error()}), answering("Second"))
    assert [call.plugin for call in calls if call.point == "Unreserve"] == ["Second", "First"]


def test_a_binder_that_skips_passes_the_pod_on():
    pod, calls = run(answering(bind=Status.skip()))
    assert pod.node_name
    assert "Bind" in [call.point for call in calls]


@pytest.mark.parametrize("answers", [{"filter": False}, {"score": 1.5}, {"permit": "wait"}])
def test_an_answer_of_the_wrong_type_is_an_error_and_not_a_verdict(answers):
    with pytest.raises(UsageError, match="plugin Mine"):
        run(answering(**answers))


def test_a_wait_ends_when_every_plugin_allows_or_the_first_times_out():
    plugins = [answering("Short", permit=Status.wait(90)), answering("Long", permit=Status.wait(600))]
    with inline([*CLUSTER, make_pod("q")], plugins=plugins) as scheduler:
        settle(scheduler)
        scheduler.waiting_pods.iterate(lambda waiting: waiting.allow("Long"))
        assert settle(scheduler) == {"p": None, "q": None}
        scheduler.waiting_pods.get(stored(scheduler, "q").uid).allow("Short")
        assert settle(scheduler)["q"]
        scheduler.clock.advance(90)
        scheduler.step()
        assert "rejected due to timeout after waiting 1m30s at plugin Short" in stored(scheduler, "p").message


def test_deleting_a_waiting_pod_frees_its_node():
    with inline(CLUSTER, plugins=[answering(permit=Status.wait(60))]) as scheduler:
        settle(scheduler)
        assert len(scheduler.cache.contents().assumed) == 1
        scheduler.api.delete(stored(scheduler, "p"))
        settle(scheduler)
        assert (scheduler.cache.contents().assumed, places(scheduler)) == ([], {})


def test_pods_to_activate_leave_the_unschedulable_map():
    class Opens(Plugin):
        is_open = False

        def filter(self, state, pod, node_info):
            return None if pod.name == "key" or self.is_open else Status.unresolvable("closed")

        def post_bind(self, state, pod, node_name):
            self.is_open = True
            state.read(PODS_TO_ACTIVATE).add(CLUSTER[-1])

        def events_to_register(self):
            return ()

    with inline(CLUSTER, plugins=[Opens]) as scheduler:
        assert settle(scheduler) == {"p": None}
        scheduler.api.create(make_pod("key"))
        assert settle(scheduler)["p"]


def test_a_node_with_a_nominee_is_filtered_on_a_clone_and_then_on_the_original():
    nominee = make_pod("nominee", priority=1, nominated_node_name="a", scheduling_gates=("later",))
    _, calls = run(answering(add_pod=None), objects=[nominee, *CLUSTER])
    original = next(call.state for call in calls if call.point == "PreFilter")
    seen = [
        (call.point, call.node, call.state is original)
        for call in calls
        if call.point in ("AddPod", "Filter")
    ]
    assert seen == [
        ("AddPod", "a", False),
        ("Filter", "a", False),
        ("Filter", "a", True),
        ("Filter", "b", True),
    ]


@pytest.mark.parametrize("generation", [CycleState, CallerLockedCycleState, InternalLockCycleState])
def test_each_cycle_state_clones_what_can_be_cloned_and_schedules(generation):
    class Copied:
        def clone(self):
            return Copied()

    state, shared = generation(), []
    state.write("copied", Copied())
    state.write("shared", shared)
    clone = state.clone()
    assert clone.read("shared") is shared
    assert clone.read("copied") is not state.read("copied")
    state.delete("shared")
    assert clone.get("shared") is shared
    with pytest.raises(StateNotFoundError):
        state.read("shared")
    pod, calls = run(answering(), parts=Parts(cycle_state=generation))
    assert pod.node_name
    assert type(calls[-1].state) is generation


def test_a_plugin_that_could_never_run_is_refused():
    class Misspelt(Plugin):
        def Filter(self, state, pod, node_info): ...

    class Half(Plugin):
        def reserve(self, state, pod, node_name): ...

    for plugin, cause in (
        (Misspelt, "extends no extension point"),
        (Half, "both reserve and unreserve"),
        (3, "not a plugin"),
    ):
        with pytest.raises(UsageError, match=cause):
            inline(CLUSTER, plugins=[plugin])


def test_the_seed_breaks_ties():
    def chosen(seed):
        return simulate(CLUSTER, seed=seed)[0].node_name

    assert [chosen(seed) for seed in range(10)] == [chosen(seed) for seed in range(10)]
    assert {chosen(seed) for seed in range(10)} == {"a", "b"}


def test_a_large_cluster_is_sampled_from_where_the_last_search_ended():
    nodes = [make_node(f"n{index:03}") for index in range(250)]
    first, second = simulate([*nodes, make_pod("p"), make_pod("q")], profile(percentageOfNodesToScore=44))
    assert first.first.feasible == [node.name for node in nodes[:110]]
    assert second.first.feasible == [node.name for node in nodes[110:220]]


def test_published_values_of_the_arithmetic():
    assert [chunk_size(pieces, 16) for pieces in (10, 100, 5000)] == [1, 7, 70]
    assert [num_feasible_nodes_to_find(n, 0) for n in (99, 100, 500, 5000, 10000)] == [99, 100, 230, 500, 500]
    assert (divide(-7, 2), round_half_up(2.5), round_half_up(0.49999999999999994)) == (-3, 3, 0)
    assert (normalized([1, 3, 0]), normalized([0, 0], reverse=True)) == ([33, 100, 0], [100, 100])


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(0, 200), st.integers(1, 16))
def test_the_parallelizer_does_each_piece_once_on_as_many_threads_as_go(pieces, parallelism):
    workers = [[] for _ in range(pieces)]
    Parallelizer(parallelism).until(pieces, lambda piece: workers[piece].append(threading.current_thread()))
    assert all(len(each) == 1 for each in workers)
    assert len({each[0] for each in workers}) == min(
        parallelism, -(-pieces // chunk_size(pieces, parallelism))
    )
