"""The scheduler on its real threads."""

import threading
from collections import Counter
from contextlib import suppress
from random import Random

import pytest

from refsched import (
    ApiError,
    ApiServer,
    Node,
    Plugin,
    Pod,
    PodGroup,
    Scheduler,
    Status,
    make_node,
    make_pod,
    parse_configuration,
)
from refsched.api.objects import Taint
from refsched.plugins.coscheduling import Coscheduling
from refsched.plugins.volcano_devices import VolcanoDevices
from support.scheduling import gang, places, settle, stored, threaded, with_args


def test_pods_fill_the_nodes_and_the_rest_say_why():
    objects = [make_node("a", cpu=2), make_node("b", cpu=2), *(make_pod(f"p{i}", cpu=1) for i in range(5))]
    with threaded(objects) as scheduler:
        assert Counter(settle(scheduler).values()) == {"a": 2, "b": 2, None: 1}
        assert stored(scheduler, "p4").message.startswith("0/2 nodes are available: 2 Insufficient cpu.")
        assert places(scheduler) == {"p4": "unschedulable"}
        assert scheduler.cache.contents().assumed == []


def test_stop_leaves_no_thread_behind_even_with_a_pod_at_permit():
    class Holds(Plugin):
        def permit(self, state, pod, node_name):
            return Status.wait(600)

    before = set(threading.enumerate())
    with Scheduler([make_node("a"), make_pod("p")], plugins=[Holds]) as scheduler:
        scheduler.wait_until_idle()
        names = {thread.name for thread in set(threading.enumerate()) - before}
        assert {"scheduling", "binding default/p", "handler nodes", "backoff flusher"} <= names
    assert set(threading.enumerate()) <= before
    assert scheduler.placements() == {"default/p": None}


def test_a_binding_overlaps_later_cycles():
    with threaded([make_node("a")]) as scheduler:
        scheduler.api.delay("bind", 5, "default/slow")
        scheduler.api.create(make_pod("slow"))
        scheduler.api.create(make_pod("quick"))
        assert settle(scheduler) == {"slow": None, "quick": "a"}
        assert settle(scheduler, 5) == {"slow": "a", "quick": "a"}


def test_a_failed_bind_is_rolled_back_and_retried_after_backoff():
    with threaded([make_node("a", cpu=1)]) as scheduler:
        scheduler.api.fail("bind", message="etcd is away")
        scheduler.api.create(make_pod("p", cpu=1))
        assert settle(scheduler) == {"p": None}
        assert stored(scheduler, "p").message == 'running Bind plugin "DefaultBinder": etcd is away'
        assert scheduler.cache.contents().nodes["a"].pods == ()
        assert settle(scheduler, 1) == {"p": None}
        assert settle(scheduler, 1) == {"p": "a"}


def test_only_a_helpful_event_wakes_a_pod():
    with threaded([make_node("a", taints=(Taint("dedicated"),)), make_pod("p")]) as scheduler:
        settle(scheduler)
        node = scheduler.api.patch(scheduler.api.get(Node, "a"), taints=(Taint("other"),))
        settle(scheduler)
        assert [each.attempts for each in scheduler.queue.contents()] == [1]
        scheduler.api.patch(node, taints=())
        assert settle(scheduler) == {"p": "a"}


def test_a_delayed_watch_keeps_the_scheduler_from_knowing():
    with threaded([make_node("a")]) as scheduler:
        scheduler.api.delay("watch", 3)
        scheduler.api.create(make_pod("p"))
        assert settle(scheduler, 2) == {"p": None}
        assert settle(scheduler, 1) == {"p": "a"}


def test_a_nomination_holds_the_room_while_the_victim_terminates():
    objects = [
        make_node("a", cpu=2),
        make_pod("victim", cpu=1, node_name="a"),
        make_pod("p", cpu=2, priority=9),
    ]
    with threaded(objects, graceful_deletion=True) as scheduler:
        settle(scheduler)
        scheduler.api.create(make_pod("small", cpu=1))
        assert settle(scheduler) == {"victim": "a", "p": None, "small": None}
        assert stored(scheduler, "p").nominated_node_name == "a"
        assert scheduler.api.requests().count(("delete", "Pod", "default/victim")) == 1
        scheduler.api.delete(stored(scheduler, "victim"), force=True)
        assert settle(scheduler) == {"p": "a", "small": None}
        assert scheduler.nominator.nominations() == {}


def test_a_failed_eviction_is_tried_again():
    with threaded([make_node("a", cpu=1), make_pod("victim", cpu=1, node_name="a")]) as scheduler:
        scheduler.api.fail("delete")
        scheduler.api.create(make_pod("p", cpu=1, priority=9))
        assert settle(scheduler) == {"p": "a"}


def test_a_gang_waits_for_its_last_member_and_is_bound_whole():
    *early, last = gang("job", 3, cpu=1)
    with threaded([make_node("a"), *early], plugins=[Coscheduling]) as scheduler:
        assert set(settle(scheduler).values()) == {None}
        assert "current pods number: 2, minMember of group: 3" in stored(scheduler, "job-0").message
        scheduler.api.create(last)
        assert set(settle(scheduler).values()) == {"a"}


def test_a_gang_too_large_for_its_min_resources_takes_nothing():
    _, *members = gang("job", 3, cpu=1)
    group = PodGroup(name="job", min_member=3, min_resources={"cpu": 3000})
    with threaded([make_node("a", cpu=2), group, *members], plugins=[Coscheduling]) as scheduler:
        assert set(settle(scheduler).values()) == {None}
        assert "resource gap: cpu 1000m" in stored(scheduler, "job-0").message


def test_an_exception_in_a_plugin_reaches_the_caller():
    class Broken(Plugin):
        def filter(self, state, pod, node_info):
            raise ZeroDivisionError(node_info.name)

    objects = [make_node("a"), make_node("b"), make_pod("p")]
    with pytest.raises(ZeroDivisionError), threaded(objects, plugins=[Broken]) as scheduler:
        scheduler.wait_until_idle()


def test_each_profile_schedules_its_own_pods():
    packing = (
        with_args("NodeResourcesFit", scoringStrategy={"type": "MostAllocated"}).profiles[0].origin.value
    )
    configuration = parse_configuration(
        {"profiles": [{"schedulerName": "spread"}, {**packing, "schedulerName": "pack"}]}
    )
    objects = [make_node("busy"), make_node("idle"), make_pod("old", cpu=2, memory="8Gi", node_name="busy")]
    objects += [make_pod(name, scheduler_name=name) for name in ("pack", "spread", "other")]
    with threaded(objects, configuration) as scheduler:
        assert settle(scheduler) == {"old": "busy", "pack": "busy", "spread": "idle", "other": None}


@pytest.mark.parametrize("seed", range(3))
def test_gangs_preemption_and_node_churn_at_once(seed):
    def node(name):
        return make_node(name, cpu=4, resources={"volcano.sh/vgpu-number": 2})

    api = ApiServer([node(f"n{i}") for i in range(4)])
    gpu = {"volcano.sh/vgpu-number": 1, "volcano.sh/vgpu-memory": 1024}
    configuration = with_args("NodeResourcesFit", ignoredResourceGroups=["volcano.sh"])

    def churn():
        for index in range(6):
            spare = api.create(make_node(f"spare{index}", taints=(Taint("new"),)))
            api.patch(api.get(Node, "n0"), annotations={"round": str(index)})
            api.delete(spare)

    plugins = [Coscheduling, VolcanoDevices]
    with Scheduler(api, configuration, plugins=plugins, parallelism=4, seed=seed) as scheduler:
        for index in range(16):
            api.create(make_pod(f"low{index}", cpu=1))
        scheduler.wait_until_idle()
        churner = threading.Thread(target=churn)
        churner.start()
        for each in [*gang("train", 3, resources=gpu), *gang("serve", 2)]:
            api.create(each)
        for index in range(3):
            api.create(make_pod(f"high{index}", cpu=2, priority=100))
        churner.join()
        placed = settle(scheduler)
        assert all(node for name, node in placed.items()), placed
        assert sum(not name.startswith("low") for name in placed) == 8
        used = Counter()
        for pod in api.all(Pod):
            used[pod.node_name] += pod.requests.get("cpu", 0)
        assert max(used.values()) <= 4000
        assert places(scheduler) == {}


def disturb(api, random):
    pods, nodes = api.all(Pod), api.all(Node)
    match random.choice(["pod"] * 5 + ["delete", "label", "node", "drain", "fail", "tick"]):
        case "pod":
            api.create(
                make_pod(
                    f"p{random.randrange(12)}", cpu=random.choice([1, 2]), priority=random.choice([0, 5, 9])
                )
            )
        case "delete" if pods:
            api.delete(random.choice(pods))
        case "label" if pods:
            api.patch(random.choice(pods), labels={"round": str(random.random())})
        case "node":
            api.create(make_node(f"n{random.randrange(4)}", cpu=3))
        case "drain" if len(nodes) > 1:
            api.delete(random.choice(nodes))
        case "fail":
            api.fail(random.choice(["bind", "delete"]))
        case "tick":
            api.clock.advance(1)


@pytest.mark.parametrize("seed", range(8))
def test_after_random_changes_queue_and_cache_agree_with_the_cluster(seed):
    random = Random(seed)
    with threaded([make_node("n0", cpu=3)], seed=seed) as scheduler:
        for step in range(40):
            with suppress(ApiError):
                disturb(scheduler.api, random)
            if step % 10 == 9:
                scheduler.wait_until_idle()
        for _ in range(8):
            placed = settle(scheduler, 11)
        cached = scheduler.cache.contents()
        assert sorted(each.pod.name for each in scheduler.queue.contents()) == sorted(
            name for name in placed if not placed[name]
        )
        assert {pod.name: pod.node_name for pod in cached.confirmed} == {
            name: node for name, node in placed.items() if node
        }
        assert cached.assumed == []
        assert all(each.requested.get("cpu", 0) <= 3000 for each in cached.nodes.values())
