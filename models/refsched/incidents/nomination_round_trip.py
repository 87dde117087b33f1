"""Preemption nominates a node by updating the pod's status. Until that update comes back, the next cycle
sees no nominee and gives the room to another pod. The preemptor no longer fits, and its nomination keeps
smaller pods off the node. Nothing crashes.

Fix: record the nomination in memory before calling the API.
"""

from refsched.incidents._record import Incident, Signature

INCIDENT = Incident(
    name="nomination-round-trip",
    title="A nomination counts only once the API server has echoed it",
    references=("kubernetes/kubernetes#72124", "kubernetes/kubernetes#72259"),
    description=__doc__,
    signatures=(
        Signature(
            kinds=("deadlock",), at=("*.*",), under=("scheduler.TestPreemptionRaces",), same_fault=False
        ),
    ),
)
