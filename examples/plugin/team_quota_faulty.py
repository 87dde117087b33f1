"""Three first drafts of TeamQuota. Each passes an ordinary test."""

from team_quota import KEY, TeamQuota


class CountsLazily(TeamQuota):
    """Filter remembers the nodes that it has seen, but it runs on several nodes at once."""

    def filter(self, state, pod, node_info):
        state.read(KEY).by_node.setdefault(node_info.name, 0)
        return super().filter(state, pod, node_info)


class ForgetsTheLock(TeamQuota):
    """PostBind runs on the pod's binding thread, beside the next pod's PreFilter."""

    def post_bind(self, state, pod, node_name):
        self.binding.pop(pod.uid, None)


class NeverRemoves(TeamQuota):
    """Preemption can never free a share."""

    def remove_pod(self, state, pod, removed, node_info):
        pass
