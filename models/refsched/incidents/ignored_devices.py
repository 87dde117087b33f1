"""Every node update empties a global slice of resource names and fills it again, under the cache's mutex.
The scheduling loop reads the slice without that mutex. It can see half a list, or the length of one
version with the pointer of another, and then dies comparing a string that is not there.

Fix: a read-write lock around the list, held for the whole refill and the whole iteration.
"""

from refsched.incidents._record import Incident, Signature

READERS = ("scheduler/api.NewResource", "scheduler/plugins/util.GetInqueueResource")
WRITERS = ("scheduler/api.NodeInfo.setNodeOthersResource",)

INCIDENT = Incident(
    name="ignored-devices",
    title="Volcano rebuilds its list of ignored devices while the scheduling loop reads it",
    references=("volcano-sh/volcano#3324", "volcano-sh/volcano#3325", "volcano-sh/volcano#3370"),
    description=__doc__,
    signatures=(
        Signature(kinds=("data-race",), at=READERS, against=WRITERS),
        Signature(kinds=("data-race",), at=WRITERS, against=READERS),
        Signature(
            kinds=("panic", "fatal"),
            at=READERS,
            message="nil pointer|invalid memory|out of range|fault|SIGSEGV|signal",
        ),
        Signature(kinds=("panic",), at=READERS, same_fault=False),
        Signature(kinds=("data-race",), at=WRITERS, against=WRITERS, same_fault=False),
    ),
)
