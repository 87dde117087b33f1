"""The queue and the cache, driven by hand."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refsched import ActionType, ClusterEvent, ManualClock, QueuedPodInfo, make_node, make_pod
from refsched.api.labels import ZONE
from refsched.cache.cache import Cache, CacheError
from refsched.cache.snapshot import Snapshot
from refsched.framework.events import ASSIGNED_POD_ADD, ASSIGNED_POD_DELETE
from refsched.queue.backoff import backoff_seconds
from refsched.queue.heap import Heap
from support.scheduling import inline, places

POD = make_pod("p", cpu=1)


@pytest.fixture
def scheduler():
    return inline([])


def fail(queue, *rejectors, pending=(), meanwhile=lambda: None):
    entry = queue.try_pop()
    meanwhile()
    entry.unschedulable_plugins, entry.pending_plugins = rejectors, pending
    return queue.requeue(entry)


def test_backoff_doubles_up_to_its_cap():
    assert [backoff_seconds(failures, 1, 10) for failures in range(7)] == [0, 1, 2, 4, 8, 10, 10]
    assert backoff_seconds(10**9, 3, 2**63 - 1) == 2**63 - 1


def test_pods_leave_by_priority_and_then_by_arrival(scheduler):
    for name, priority in ("c", 0), ("a", 0), ("urgent", 5), ("b", 0):
        scheduler.queue.add(make_pod(name, priority=priority))
    assert [entry.pod.name for entry in iter(scheduler.queue.try_pop, None)] == ["urgent", "c", "a", "b"]


@pytest.mark.parametrize(
    ("event", "options", "place"),
    [
        (ASSIGNED_POD_DELETE, {}, "backoff"),
        (ASSIGNED_POD_DELETE, {"pending": ("NodeResourcesFit",)}, "active"),
        (ASSIGNED_POD_ADD, {}, "unschedulable"),
    ],
)
def test_an_event_during_the_attempt_is_not_lost(scheduler, event, options, place):
    queue = scheduler.queue
    queue.add(POD)
    fail(queue, "NodeResourcesFit", **options, meanwhile=lambda: queue.move_all(event, make_pod("other")))
    assert places(scheduler) == {"p": place}


def test_an_event_before_the_attempt_does_not_count(scheduler):
    queue = scheduler.queue
    queue.add(make_pod("earlier"))
    queue.try_pop()
    queue.move_all(ASSIGNED_POD_DELETE, make_pod("other"))
    queue.add(POD)
    fail(queue, "NodeResourcesFit")
    assert places(scheduler) == {"earlier": "in-flight", "p": "unschedulable"}


def test_activating_a_pod_in_flight_wakes_only_that_pod(scheduler):
    queue = scheduler.queue
    queue.add(make_pod("bystander"))
    queue.add(POD)
    fail(
        queue, "NodeName", meanwhile=lambda: fail(queue, "NodeName", meanwhile=lambda: queue.activate([POD]))
    )
    assert places(scheduler) == {"bystander": "unschedulable", "p": "backoff"}


def test_a_rejected_pod_may_be_popped_early_but_not_one_that_met_an_error(scheduler):
    queue = scheduler.queue
    queue.add(POD)
    fail(queue, "NodeName")
    queue.move_all(ClusterEvent("Node", ActionType.ADD), None, make_node("a"))
    assert fail(queue)
    assert queue.try_pop() is None
    scheduler.clock.advance(1.9)
    assert queue.flush_backoff()
    scheduler.clock.advance(0.1)
    assert not queue.flush_backoff()
    assert queue.try_pop().attempts == 3


def test_the_flush_takes_pods_after_five_minutes_and_keeps_their_count(scheduler):
    queue = scheduler.queue
    queue.add(POD)
    fail(queue, "NodeName")
    for seconds, place in (300, "unschedulable"), (1, "active"):
        scheduler.clock.advance(seconds)
        queue.flush_unschedulable()
        assert places(scheduler) == {"p": place}
    fail(queue, "NodeName")
    assert queue.contents()[0].backoff_seconds == 2


def test_a_gate_holds_against_activation_until_it_is_removed(scheduler):
    gated = replace(POD, scheduling_gates=("quota",))
    scheduler.queue.add(gated)
    scheduler.queue.activate([gated])
    assert places(scheduler) == {"p": "gated"}
    scheduler.queue.update(gated, POD)
    assert places(scheduler) == {"p": "active"}


def test_a_pod_never_gets_a_second_entry(scheduler):
    queue = scheduler.queue
    queue.add(POD)
    entry = queue.try_pop()
    queue.update(POD, replace(POD, labels={"a": "b"}))
    assert [each.place for each in queue.contents()] == ["in-flight"]
    queue.done(entry)
    queue.update(POD, replace(POD, labels={"a": "c"}))
    assert not queue.requeue(entry)
    assert [each.place for each in queue.contents()] == ["active"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("abcdefgh"), st.none() | st.integers(0, 9)), max_size=40))
def test_the_heap_agrees_with_sorting(operations):
    heap, model = Heap(lambda first, second: first.timestamp < second.timestamp), {}
    for name, timestamp in operations:
        if timestamp is None:
            assert bool(heap.remove(f"default/{name}")) == (model.pop(name, None) is not None)
        else:
            heap.push(QueuedPodInfo(make_pod(name), timestamp))
            model[name] = timestamp
    assert [entry.pod.name for entry in iter(heap.pop, None)] == sorted(model, key=model.get)


def test_an_assumed_pod_is_charged_once_and_confirmed_even_elsewhere():
    cache = Cache(ManualClock())
    for name in "ab":
        cache.set_node(make_node(name))
    cache.assume_pod(replace(POD, node_name="a"))
    with pytest.raises(CacheError):
        cache.assume_pod(replace(POD, node_name="b"))
    cache.add_pod(replace(POD, node_name="b"))
    with pytest.raises(CacheError):
        cache.forget_pod(replace(POD, node_name="b"))
    assert {name: info.requested["cpu"] for name, info in cache.contents().nodes.items()} == {
        "a": 0,
        "b": 1000,
    }


@pytest.mark.parametrize(("ttl", "left"), [(0, 1), (30, 0)])
def test_an_assumed_pod_expires_only_with_a_ttl(ttl, left):
    clock, pod = ManualClock(), replace(POD, node_name="a")
    cache = Cache(clock, ttl)
    cache.assume_pod(pod)
    cache.finish_binding(pod)
    clock.advance(31)
    cache.cleanup_assumed_pods()
    assert len(cache.contents().assumed) == left


def test_nodes_are_listed_a_zone_at_a_time():
    cache, snapshot = Cache(ManualClock()), Snapshot()
    for name in "a1", "a2", "a3", "b1", "c1", "c2":
        cache.set_node(make_node(name, labels={ZONE: name[0]}))
    cache.update_snapshot(snapshot)
    assert [each.name for each in snapshot.nodes] == ["a1", "b1", "c1", "a2", "c2", "a3"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["node", "pod", "refresh"]), st.sampled_from("abc")), max_size=30))
def test_a_snapshot_refreshed_in_steps_equals_the_cluster(operations):
    cache, snapshot, nodes, pods = Cache(ManualClock()), Snapshot(), set(), set()
    for operation, name in [*operations, ("refresh", "")]:
        if operation == "node":
            (cache.remove_node if name in nodes else cache.set_node)(make_node(name))
            nodes ^= {name}
        elif operation == "pod":
            (cache.remove_pod if name in pods else cache.add_pod)(make_pod(name, node_name=name))
            pods ^= {name}
        else:
            cache.update_snapshot(snapshot)
            assert {each.name: len(each.pods) for each in snapshot.nodes} == {n: n in pods for n in nodes}
            assert set(snapshot.by_name) == nodes


@pytest.mark.parametrize("old_first", [True, False])
@pytest.mark.parametrize("binding", [True, False])
def test_a_failed_pod_does_not_displace_one_recreated_under_its_name(scheduler, old_first, binding):
    queue = scheduler.queue
    queue.add(replace(POD, uid="old"))
    old = queue.try_pop()
    queue.delete(old.pod)
    queue.add(replace(POD, uid="new"))
    new = queue.try_pop()
    if binding:
        queue.done(new)
    for entry in (old, new) if old_first else (new, old):
        assert queue.requeue(entry) == (entry is new)
    assert [(each.pod.uid, each.place) for each in queue.contents()] == [("new", "backoff")]
