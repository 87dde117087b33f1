"""Kinds and Go frames that several signatures share."""

from refsched.incidents._record import Kind

RACES: tuple[Kind, ...] = ("data-race", "concurrent-map")
CRASHES: tuple[Kind, ...] = (*RACES, "panic", "fatal")

ENTRY_UPDATE = (
    "scheduler/framework.PodInfo.Update",
    "scheduler/framework.QueuedPodInfo.Update",
    "scheduler/queue.updatePod",
)
NOMINATOR = (
    "scheduler/queue.nominator.*",
    "scheduler/queue.nominatedPodMap.*",
    "scheduler/queue.*.AddNominatedPod",
    "scheduler/queue.NominatedNodeName",
    "scheduler/queue.nominatedNodeName",
    "scheduler/queue.podToRef",
)
FAILURE_HANDLER = (
    "scheduler.Scheduler.handleSchedulingFailure",
    "scheduler.Scheduler.recordSchedulingFailure",
    "scheduler.MakeDefaultErrorFunc",
)
