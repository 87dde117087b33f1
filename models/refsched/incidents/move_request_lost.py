"""One flag recorded that the cluster had changed, and every Pop cleared it. If a node changes and another
pod is popped before a failed pod's requeue runs, that pod is parked as unschedulable although it now
fits. Nothing crashes.

Fix: compare the cycle of the last move request with the cycle in which the pod was tried.
"""

from refsched.incidents._frames import CRASHES
from refsched.incidents._record import Incident, Signature

INCIDENT = Incident(
    name="move-request-lost",
    title="A move request is forgotten before the failed pod is requeued",
    references=("kubernetes/kubernetes#73078", "kubernetes/kubernetes#73309"),
    description=__doc__,
    signatures=(
        Signature(
            kinds=CRASHES,
            at=("scheduler.PriorityQueue.AddUnschedulableIfNotPresent",),
            under=("scheduler/factory.*MakeDefaultErrorFunc",),
            same_fault=False,
        ),
    ),
)
