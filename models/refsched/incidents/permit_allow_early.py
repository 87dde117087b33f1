"""Permit used to run on each pod's binding thread. One pod is told to wait; before it is registered, its
sibling completes the group and allows every waiting pod that it can see. The first waits until its
timeout while the sibling binds.

Fix: run Permit and register the pod on the scheduling thread, and leave only the wait to the binding
thread.
"""

from refsched.incidents._frames import RACES
from refsched.incidents._record import Incident, Signature

INCIDENT = Incident(
    name="permit-allow-early",
    title="Allow arrives before the pod is registered as waiting",
    references=("kubernetes/kubernetes#88179", "kubernetes/kubernetes#88199"),
    description=__doc__,
    signatures=(
        # Since the fix the wait is in WaitOnPermit, where a blocked goroutine is normal.
        Signature(
            kinds=("deadlock",),
            at=("scheduler/framework.*.RunPermitPlugins",),
            role="blocked",
            same_fault=False,
        ),
        Signature(kinds=RACES, at=("scheduler/framework.waitingPodsMap.*",), same_fault=False),
    ),
)
