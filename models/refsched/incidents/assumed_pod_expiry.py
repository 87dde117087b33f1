"""The cache dropped an assumed pod 30 seconds after binding unless an event had confirmed it. When a slow
API server delays that event, the pod's room is given away a second time and the node is overcommitted.

Fix: assumed pods no longer expire (v1.25).
"""

from refsched.incidents._frames import CRASHES
from refsched.incidents._record import Incident, Signature

INCIDENT = Incident(
    name="assumed-pod-expiry",
    title="An assumed pod expires before its binding is confirmed",
    references=("kubernetes/kubernetes#110925", "kubernetes/kubernetes#106412"),
    description=__doc__,
    signatures=(
        Signature(
            kinds=CRASHES,
            at=("scheduler/cache.*",),
            under=("scheduler/cache.*.cleanupAssumedPods", "scheduler/cache.*.expirePod"),
            same_fault=False,
        ),
    ),
)
