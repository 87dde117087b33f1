"""Which pods have been promised which node."""

from __future__ import annotations

from racecheck import RWLock
from refsched.api.objects import Pod
from refsched.cluster.informers import Informers


class Nominator:
    """Holds the pods themselves, which are immutable, and never their queue entries."""

    def __init__(self, informers: Informers) -> None:
        self._informers = informers
        self._lock = RWLock()
        self._by_node: dict[str, dict[str, Pod]] = {}
        self._node_of: dict[str, str] = {}

    def add(self, pod: Pod, node_name: str | None = None) -> None:
        """None takes the node from the pod's status; an empty name clears the nomination."""
        with self._lock.write():
            self._add(pod, node_name)

    def update(self, old: Pod, new: Pod) -> None:
        with self._lock.write():
            # The status update of a fresh nomination may still be on its way.
            is_silent = not old.nominated_node_name and not new.nominated_node_name
            self._add(new, self._node_of.get(old.uid) if is_silent else None)

    def delete(self, pod: Pod) -> str:
        """Returns the node that it was nominated to, or an empty name."""
        with self._lock.write():
            return self._delete(pod)

    def nominated_pods_for_node(self, node_name: str) -> list[Pod]:
        with self._lock.read():
            return list(self._by_node.get(node_name, {}).values())

    def nominations(self) -> dict[str, list[Pod]]:
        """By node."""
        with self._lock.read():
            return {name: list(pods.values()) for name, pods in self._by_node.items()}

    def _add(self, pod: Pod, node_name: str | None) -> None:
        self._delete(pod)
        if node_name := pod.nominated_node_name if node_name is None else node_name:
            stored = self._informers.get(Pod, pod.key)
            if stored is not None and stored.uid == pod.uid and not stored.node_name:
                self._node_of[pod.uid] = node_name
                self._by_node.setdefault(node_name, {})[pod.uid] = pod

    def _delete(self, pod: Pod) -> str:
        node_name = self._node_of.pop(pod.uid, "")
        if node_name:
            del self._by_node[node_name][pod.uid]
            if not self._by_node[node_name]:
                del self._by_node[node_name]
        return node_name
