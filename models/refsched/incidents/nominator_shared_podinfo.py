"""A failed pod is requeued and then nominated. In between, the pod handler updates its PodInfo under the
queue's lock, while the nominator reads it under its own.

Fix: one lock for both (v1.26.3).
"""

from refsched.incidents._frames import ENTRY_UPDATE, FAILURE_HANDLER, NOMINATOR
from refsched.incidents._record import Incident, Signature

# The queue left internal/ long after this fix, so that path tells this race from its return.
OLD_QUEUE = ("scheduler/internal/queue.*",)

INCIDENT = Incident(
    name="nominator-shared-podinfo",
    title="The queue and the nominator guard one PodInfo with different locks",
    references=("kubernetes/kubernetes#115762", "kubernetes/kubernetes#116395"),
    description=__doc__,
    signatures=(
        Signature(kinds=("data-race",), at=NOMINATOR, against=ENTRY_UPDATE),
        Signature(kinds=("data-race",), at=NOMINATOR, under=OLD_QUEUE, against=ENTRY_UPDATE),
        Signature(
            kinds=("data-race",), at=ENTRY_UPDATE, under=OLD_QUEUE, against=(*NOMINATOR, *FAILURE_HANDLER)
        ),
    ),
)
