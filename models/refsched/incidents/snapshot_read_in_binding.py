"""The snapshot has no lock, as it belongs to the scheduling cycle. A PreBind or Bind plugin that looks up a
node in it runs beside the next cycle, whose refresh writes the node map and overwrites changed nodes in
place.

Fix: binding plugins read from the informers instead. Upstream changed only the documentation.
"""

from refsched.incidents._frames import RACES
from refsched.incidents._record import Incident, Signature

LOOKUP = ("scheduler/cache.Snapshot.*", "scheduler/snapshot.*", "scheduler/nodeinfo.Snapshot.*")
REFRESH = (
    "scheduler/cache.*.UpdateSnapshot",
    "scheduler/cache.*.UpdateNodeInfoSnapshot",
    "scheduler/cache.*.updateNodeInfoSnapshotList",
    "scheduler/cache.*.removeDeletedNodesFromSnapshot",
)
BINDING = (
    "*.*.Pre[Bb]ind",
    "*.*.Bind",
    "*.*.Post[Bb]ind",
    "scheduler/framework.*.Run*[Bb]indPlugins",
    "scheduler.Scheduler.*[Bb]indingCycle*",
)

INCIDENT = Incident(
    name="snapshot-read-in-binding",
    title="A binding plugin reads the snapshot while the next cycle refreshes it",
    references=("kubernetes/kubernetes#118783", "kubernetes/kubernetes#80357", "kubernetes/kubernetes#80412"),
    description=__doc__,
    signatures=(
        Signature(kinds=RACES, at=(*LOOKUP, "scheduler.NodeInfo.*"), under=BINDING, against=REFRESH),
        Signature(kinds=RACES, at=REFRESH, against=BINDING),
        Signature(
            kinds=("data-race",), at=("scheduler.*",), under=REFRESH, against=BINDING, same_fault=False
        ),
        Signature(kinds=RACES, at=LOOKUP, against=REFRESH, same_fault=False),
    ),
)
