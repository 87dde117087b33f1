"""The eviction thread stops marking a pod as preempting just before it deletes the last victim. While that
call is slow, any other deletion wakes the pod, which still does not fit and preempts the same victim once
more.

Fix: remember the last victim, and hold the pod back until that victim is seen to be terminating or gone.
"""

from refsched.incidents._frames import CRASHES
from refsched.incidents._record import Incident, Signature

INCIDENT = Incident(
    name="last-victim-repeated",
    title="Asynchronous preemption deletes its last victim again and again",
    references=("kubernetes/kubernetes#134249", "kubernetes/kubernetes#134730"),
    description=__doc__,
    signatures=(
        Signature(
            kinds=CRASHES,
            at=(
                "scheduler/preemption.*.prepareCandidateAsync",
                "scheduler/preemption.*.IsPodRunningPreemption",
            ),
            same_fault=False,
        ),
    ),
)
