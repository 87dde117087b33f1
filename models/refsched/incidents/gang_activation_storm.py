"""Each member of a group that waits at Permit asks the queue to activate all the others: (N-1)^2 requests
where N-1 would do. The scheduler burns CPU logging "To-activate pod does not exist", while other pods go
untried.

Fix: only the first member to be assigned activates its siblings.
"""

from refsched.incidents._frames import CRASHES
from refsched.incidents._record import Incident, Signature, Version
from refsched.plugins.coscheduling import Coscheduling

ACTIVATE_SIBLINGS = ("coscheduling.PodGroupManager.ActivateSiblings",)


def every_waiter_activates(assigned: int, min_member: int) -> bool:
    return assigned < min_member


class StormingCoscheduling(Coscheduling):
    """The faulty part: `Scheduler(plugins=[StormingCoscheduling])`. It keeps the name Coscheduling."""

    activation_rule = staticmethod(every_waiter_activates)


INCIDENT = Incident(
    name="gang-activation-storm",
    title="Every waiting member of a gang activates all its siblings",
    references=("kubernetes-sigs/scheduler-plugins#700", "kubernetes-sigs/scheduler-plugins#682"),
    description=__doc__,
    faulty=(Version(plugins=(StormingCoscheduling,)),),
    signatures=(
        Signature(kinds=CRASHES, at=ACTIVATE_SIBLINGS, same_fault=False),
        Signature(
            kinds=("deadlock",),
            at=(*ACTIVATE_SIBLINGS, "scheduler/queue.PriorityQueue.[Aa]ctivate"),
            role="running",
            same_fault=False,
        ),
    ),
)
