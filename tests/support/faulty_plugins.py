"""Plugins that `check_plugin` must reject, each for the fault that its docstring names."""

import threading
from collections import Counter

from racecheck import RWLock
from refsched import ActionType, ClusterEvent, Node, Plugin, Status


class FilterFillsState(Plugin):
    """Workers fill a dict in CycleState without a lock."""

    def pre_filter(self, state, pod, nodes):
        state.write("seen", {})

    def filter(self, state, pod, node_info):
        state.read("seen")[node_info.name] = len(node_info.pods)


class FilterWritesAKey(Plugin):
    """Filter writes CycleState itself, which was a plain map until Kubernetes v1.22."""

    def filter(self, state, pod, node_info):
        state.write(f"checked/{node_info.name}", True)


class Volumes:
    def __init__(self, by_node):
        self.lock, self.by_node = threading.Lock(), by_node

    def clone(self):
        return Volumes(self.by_node)


class LockPerClone(Plugin):
    """A clone for a nominated pod has a new lock and the same map."""

    def pre_filter(self, state, pod, nodes):
        state.write("volumes", Volumes({}))

    def filter(self, state, pod, node_info):
        volumes = state.read("volumes")
        with volumes.lock:
            volumes.by_node[node_info.name] = pod.volume_claims


class BindReadsSnapshot(Plugin):
    """PreBind looks its node up in the snapshot."""

    def pre_bind(self, state, pod, node_name):
        if self.handle.snapshot.get(node_name) is None:
            return Status.error("the node has gone")
        return None


class KeepsNodeInfo(Plugin):
    """PostBind reads a NodeInfo that Reserve kept."""

    def reserve(self, state, pod, node_name):
        state.write("node", [self.handle.snapshot.get(node_name)])

    def unreserve(self, state, pod, node_name):
        pass

    def post_bind(self, state, pod, node_name):
        state.write("neighbours", len(state.read("node")[0].pods))


class SharesDevicesWithCache(Plugin):
    """The cycle's copy of the cache shares each node's device map, which the node handler writes."""

    def __init__(self, args, handle):
        self.lock, self.devices = threading.Lock(), {}
        handle.informers.add_handler("devices", Node, self.on_node)

    def on_node(self, old, new):
        if new:
            with self.lock:
                self.devices.setdefault(new.name, {})["gpus"] = new.allocatable.get("example.com/gpu", 0)

    def pre_filter(self, state, pod, nodes):
        with self.lock:
            state.write("devices", dict(self.devices))

    def filter(self, state, pod, node_info):
        if not state.read("devices").get(node_info.name, {}).get("gpus"):
            return Status.unschedulable("no GPU")
        return None


class ScoreFillsAMap(Plugin):
    """Workers store different nodes' results in one map on the plugin."""

    def __init__(self):
        self.numa_nodes = {}

    def score(self, state, pod, node_info):
        self.numa_nodes[node_info.name] = 2
        return 50


class FilterCreatesInnerMap(Plugin):
    """Two workers both find the pod's inner map missing. It is a class attribute."""

    assignments = {}  # noqa: RUF012

    def filter(self, state, pod, node_info):
        if pod.uid not in self.assignments:
            self.assignments[pod.uid] = {}
        self.assignments[pod.uid][node_info.name] = 0


class BindingBesideCycle(Plugin):
    """PostBind counts under a lock that the next cycle does not take."""

    def __init__(self):
        self.lock, self.bound = threading.Lock(), Counter()

    def pre_score(self, state, pod, nodes):
        state.write("busiest", max(self.bound.values(), default=0))

    def post_bind(self, state, pod, node_name):
        with self.lock:
            self.bound[node_name] += 1


class Ledger(Plugin):
    def __init__(self):
        self.lock, self.held = threading.Lock(), {}

    def reserve(self, state, pod, node_name):
        with self.lock:
            self.held[pod.uid] = node_name


class UnreserveWithoutLock(Ledger):
    """Unreserve forgets that it may run on a binding thread."""

    def unreserve(self, state, pod, node_name):
        self.held.pop(pod.uid, None)


class UnreserveExpectsReserve(Ledger):
    """It raises for a pod that holds nothing."""

    def unreserve(self, state, pod, node_name):
        with self.lock:
            del self.held[pod.uid]


class UnreserveCountsDown(Ledger):
    """A second call gives the slot back again."""

    def reserve(self, state, pod, node_name):
        with self.lock:
            self.held[node_name] = self.held.get(node_name, 0) + 1

    def unreserve(self, state, pod, node_name):
        with self.lock:
            self.held[node_name] = self.held.get(node_name, 0) - 1


class WritesUnderReadLock(Plugin):
    """A read lock does not keep workers apart."""

    def __init__(self):
        self.lock, self.calls = RWLock(), 0

    def filter(self, state, pod, node_info):
        with self.lock.read():
            self.calls += 1


class HintCounts(Plugin):
    """A queueing hint runs on a handler's thread."""

    def __init__(self):
        self.hints = []

    def events_to_register(self):
        return [ClusterEvent("Node", ActionType.ALL, self.hint)]

    def hint(self, pod, old, new):
        self.hints.append(pod.name)
        return False

    def pre_filter(self, state, pod, nodes):
        return Status.unresolvable(f"after {len(self.hints)} hints")


class ChargesTheSnapshot(Plugin):
    """Reserve books its devices in the snapshot."""

    def reserve(self, state, pod, node_name):
        self.handle.snapshot.get(node_name).requested["example.com/slot"] = 1

    def unreserve(self, state, pod, node_name):
        pass


class LabelsThePod(Plugin):
    """PreFilter leaves a note on the pod."""

    def pre_filter(self, state, pod, nodes):
        pod.labels["checked"] = "yes"


class Tally:
    def __init__(self, pods):
        self.pods = Counter(pods)

    def clone(self):
        return Tally(self.pods)


class AtMostFour(Plugin):
    def pre_filter(self, state, pod, nodes):
        state.write("tally", Tally({each.name: len(each.pods) for each in nodes}))

    def add_pod(self, state, pod, added, node_info):
        state.read("tally").pods[node_info.name] += 1

    def remove_pod(self, state, pod, removed, node_info):
        state.read("tally").pods[node_info.name] -= 1

    def filter(self, state, pod, node_info):
        return Status.unschedulable("full") if state.read("tally").pods[node_info.name] >= 4 else None


class RemovePodForgets(AtMostFour):
    """RemovePod takes back only pods of lower priority."""

    def remove_pod(self, state, pod, removed, node_info):
        state.read("tally").pods[node_info.name] -= removed.priority < pod.priority


class StateWithoutClone(AtMostFour):
    """The value has no clone method, so AddPod on a clone changes the original."""

    def pre_filter(self, state, pod, nodes):
        state.write("tally", type("Shared", (), {})())
        state.read("tally").pods = Counter()


class ScoresInMillicores(Plugin):
    """It has no normalize_score."""

    def score(self, state, pod, node_info):
        return node_info.allocatable["cpu"]


class NormalizesBelowZero(ScoresInMillicores):
    """It subtracts the highest score instead of the lowest."""

    def normalize_score(self, state, pod, scores):
        highest = max(each.score for each in scores)
        for each in scores:
            each.score = (each.score - highest) // 100


class FirstTwoWin(Plugin):
    """Under its lock, it admits whichever nodes come first."""

    def pre_filter(self, state, pod, nodes):
        state.write("admitted", (threading.Lock(), set()))

    def filter(self, state, pod, node_info):
        lock, admitted = state.read("admitted")
        with lock:
            if len(admitted) < 2:
                admitted.add(node_info.name)
            return None if node_info.name in admitted else Status.unresolvable("enough")


class ScoresByPosition(Plugin):
    """NormalizeScore prefers the nodes that are listed first."""

    def score(self, state, pod, node_info):
        return 0

    def normalize_score(self, state, pod, scores):
        for index, each in enumerate(scores):
            each.score = 100 - index


class ScratchInState(Plugin):
    """Each access is atomic, but workers overwrite each other's scratch value."""

    def score(self, state, pod, node_info):
        state.write("scratch", node_info.allocatable["cpu"] // 1000)
        return state.read("scratch")


class TwoLocks(Plugin):
    """Workers on odd and even nodes nest two locks in opposite orders."""

    def __init__(self):
        self.locks = [threading.Lock(), threading.Lock()]

    def filter(self, state, pod, node_info):
        odd = node_info.name.endswith(("1", "3"))
        with self.locks[odd], self.locks[not odd]:
            pass


class OnlyForItsOwnLabel(Plugin):
    """Its race is behind a label that no generated pod would have."""

    def pre_filter(self, state, pod, nodes):
        if pod.labels.get("acme.io/tier") != "gold":
            return Status.skip()
        state.write("fits", [])
        return None

    def filter(self, state, pod, node_info):
        state.read("fits").append(node_info.name)
