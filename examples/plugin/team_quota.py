"""Gives each team a share of every node, and prefers the nodes where the team has least."""

import threading
from collections import Counter

from refsched import MAX_NODE_SCORE, Plugin, Status

TEAM = "example.com/team"
KEY = "TeamQuota"


class Counts:
    """The team's pods on each node. Filter and Score only read it; AddPod and RemovePod change a clone."""

    def __init__(self, by_node):
        self.by_node = Counter(by_node)

    def clone(self):
        return Counts(self.by_node)


class TeamQuota(Plugin):
    def __init__(self, args, handle):
        super().__init__(args, handle)
        self.limit = args.get("podsPerNode", 3)
        self.lock = threading.Lock()
        self.binding = {}  # The team of each pod between Reserve and the end of its binding, by UID.

    def pre_filter(self, state, pod, nodes):
        team = pod.labels.get(TEAM)
        if team is None:
            return Status.skip()
        with self.lock:
            if [*self.binding.values()].count(team) >= 8:
                return Status.unschedulable(f"team {team} has too many pods being bound")
        ours = (node.name for node in nodes for other in node.pods if other.labels.get(TEAM) == team)
        state.write(KEY, Counts(ours))
        return None

    def add_pod(self, state, pod, added, node_info):
        if added.labels.get(TEAM) == pod.labels[TEAM]:
            state.read(KEY).by_node[node_info.name] += 1

    def remove_pod(self, state, pod, removed, node_info):
        if removed.labels.get(TEAM) == pod.labels[TEAM]:
            state.read(KEY).by_node[node_info.name] -= 1

    def filter(self, state, pod, node_info):
        if state.read(KEY).by_node[node_info.name] >= self.limit:
            return Status.unschedulable("node(s) had the team's share in use")
        return None

    def score(self, state, pod, node_info):
        counts = state.get(KEY)
        return MAX_NODE_SCORE // (1 + counts.by_node[node_info.name]) if counts else 0

    def reserve(self, state, pod, node_name):
        with self.lock:
            self.binding[pod.uid] = pod.labels.get(TEAM)

    def unreserve(self, state, pod, node_name):
        with self.lock:
            self.binding.pop(pod.uid, None)

    def post_bind(self, state, pod, node_name):
        self.unreserve(state, pod, node_name)
