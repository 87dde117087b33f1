"""An event reaches a preemptor while its evictions run, so DefaultPreemption gates it. If a faulty hint then
declines the victims' deletions, only the periodic flush is left, and that passes over gated pods. The pod
stays pending beside free room.

Fix: let the flush reach gated pods.
"""

from refsched.incidents._frames import CRASHES
from refsched.incidents._record import Incident, Signature

INCIDENT = Incident(
    name="gated-preemptor-stuck",
    title="A pod gated during its own preemption is never tried again",
    references=("kubernetes/kubernetes#139162",),
    description=__doc__,
    signatures=(
        Signature(
            kinds=CRASHES,
            at=("scheduler/defaultpreemption.DefaultPreemption.PreEnqueue",),
            under=("scheduler/queue.PriorityQueue.movePodsToActiveOrBackoffQueue",),
            same_fault=False,
        ),
    ),
)
