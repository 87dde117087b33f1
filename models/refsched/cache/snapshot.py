"""The nodes as one scheduling cycle sees them."""

from __future__ import annotations

from collections.abc import Sequence

from racecheck import watch
from refsched.framework.node_info import NodeInfo


@watch
class Snapshot:
    """Has no lock, and is refreshed in place before each cycle: a binding must not read it."""

    def __init__(self) -> None:
        self.generation = 0
        self.by_name: dict[str, NodeInfo] = {}
        self.nodes: Sequence[NodeInfo] = ()
        self.nodes_with_affinity: Sequence[NodeInfo] = ()
        self.nodes_with_required_anti_affinity: Sequence[NodeInfo] = ()

    def get(self, node_name: str) -> NodeInfo | None:
        return self.by_name.get(node_name)
