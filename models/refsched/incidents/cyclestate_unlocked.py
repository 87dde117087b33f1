"""Filter workers share one CycleState, a plain map that callers had to lock until v1.21. A custom plugin
locks it and writes; a built-in plugin on another node reads with no lock, and gets the blame for the
crash.

Fix: the methods lock for themselves (v1.22). Clone still walked the map unlocked until it became a
sync.Map (v1.24).
"""

from refsched.framework.older_cycle_states import CallerLockedCycleState, InternalLockCycleState
from refsched.incidents._frames import RACES
from refsched.incidents._record import Incident, Signature, Version
from refsched.scheduler.parts import Parts

# The type was called PluginContext until v1.16.
MAP_METHODS = tuple(
    f"framework.{owner}.{method}"
    for owner in ("CycleState", "PluginContext")
    for method in ("Read", "Write", "Delete", "Clone")
)

INCIDENT = Incident(
    name="cyclestate-unlocked",
    title="Parallel Filter plugins share a CycleState that only some of them lock",
    references=(
        "kubernetes/kubernetes#95887",
        "kubernetes/kubernetes#101542",
        "kubernetes/kubernetes#101476",
        "kubernetes/kubernetes#103975",
    ),
    description=__doc__,
    faulty=(
        Version(name="v1.21", parts=Parts(cycle_state=CallerLockedCycleState)),
        Version(name="v1.23", parts=Parts(cycle_state=InternalLockCycleState)),
    ),
    fixed=Version(name="v1.24"),
    signatures=(
        Signature(kinds=RACES, at=MAP_METHODS, against=MAP_METHODS),
        Signature(kinds=RACES, at=MAP_METHODS, same_fault=False),
    ),
)
