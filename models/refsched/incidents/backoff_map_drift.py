"""Attempts were counted in a map beside the queue, and each requeue swept old entries out of it, even those
of pods still backing off. The flusher then logs "Unable to find backoff value for pod", and the pod
starts again from the shortest backoff, starving others. Every access is locked, so Go reports no race.

Fix: keep the count and the time in the queue entry itself (v1.18).
"""

from refsched.incidents._frames import CRASHES
from refsched.incidents._record import Incident, Signature

INCIDENT = Incident(
    name="backoff-map-drift",
    title="PodBackoffMap forgets the attempts of a pod that is still queued",
    references=(
        "kubernetes/kubernetes#87948",
        "kubernetes/kubernetes#87832",
        "kubernetes/kubernetes#87616",
        "kubernetes/kubernetes#78849",
    ),
    description=__doc__,
    signatures=(
        Signature(
            kinds=CRASHES,
            at=("scheduler/queue.PodBackoffMap.*", "scheduler/queue.PriorityQueue.backoffPod"),
            same_fault=False,
        ),
    ),
)
