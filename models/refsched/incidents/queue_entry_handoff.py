"""The failure handler and the queue's Update both hand an entry to the queue and then read its PodInfo for
the nominator. By then the pod handler may have updated it, or the next attempt may have popped it, failed
and replaced it.

Fix: hold the queue's locks across the nominator's calls, and read what is needed before requeueing.
"""

from refsched.incidents._frames import ENTRY_UPDATE, FAILURE_HANDLER, NOMINATOR
from refsched.incidents._record import Incident, Signature

HAND_OVER = ("scheduler/queue.PriorityQueue.Update", "scheduler/queue.PriorityQueue.moveToActiveQ")

INCIDENT = Incident(
    name="queue-entry-handoff",
    title="A queue entry is read after another thread has taken it over",
    references=(
        "kubernetes/kubernetes#132025",
        "kubernetes/kubernetes#132451",
        "kubernetes/kubernetes#139340",
        "kubernetes/kubernetes#140253",
    ),
    description=__doc__,
    signatures=(
        Signature(
            kinds=("data-race",),
            at=FAILURE_HANDLER,
            against=(*FAILURE_HANDLER, *NOMINATOR, *ENTRY_UPDATE, *HAND_OVER),
        ),
        Signature(
            kinds=("data-race",), at=(*NOMINATOR, *HAND_OVER), against=FAILURE_HANDLER, same_fault=False
        ),
        Signature(
            kinds=("data-race",),
            at=(*NOMINATOR, *ENTRY_UPDATE),
            under=("scheduler/backend/queue.*",),
            against=(*NOMINATOR, *ENTRY_UPDATE, *FAILURE_HANDLER),
        ),
    ),
)
