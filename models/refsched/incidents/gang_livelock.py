"""The cluster has room for a group in total, but not node by node. One member waits at Permit and activates
the rest; the next fails, and PostFilter rejects the first; a third takes the freed node and activates the
others again. Pods behind the group are never tried.

Mitigation: back the whole group off after a failure. Upstream offers that as an option, off by default.
"""

from refsched.incidents._record import Incident, Signature

INCIDENT = Incident(
    name="gang-livelock",
    title="A gang that cannot fit keeps the scheduler busy for ever",
    references=("kubernetes-sigs/scheduler-plugins#429", "kubernetes-sigs/scheduler-plugins#559"),
    description=__doc__,
    signatures=(
        Signature(
            kinds=("deadlock",),
            at=("*.*",),
            under=("coscheduling.Coscheduling.PostFilter", "coscheduling.PodGroupManager.ActivateSiblings"),
            role="running",
            same_fault=False,
        ),
    ),
)
