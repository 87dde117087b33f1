"""VolumeBinding's Filter stores each node's volumes in one map, under the CycleState's lock. A worker whose
node has a nominated pod works on a clone of the CycleState, which has a new lock but the same map. Two
workers then write at once.

Fix: put the mutex in the shared value.
"""

from refsched.incidents._frames import RACES
from refsched.incidents._record import Incident, Signature

FILTER = ("volumebinding.VolumeBinding.Filter",)

INCIDENT = Incident(
    name="volumebinding-wrong-lock",
    title="VolumeBinding guards a shared map with the lock of a cloned CycleState",
    references=("kubernetes/kubernetes#96777", "kubernetes/kubernetes#96772"),
    description=__doc__,
    signatures=(Signature(kinds=RACES, at=FILTER, against=FILTER),),
)
