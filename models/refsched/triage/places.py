"""Tells which of the scheduler's threads a stack is on, and in which phase."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from refsched.triage.report import Frame, Report, Stack


class Thread(StrEnum):
    STARTUP = "start-up"
    SCHEDULING = "scheduling thread"
    WORKER = "parallel worker"
    BINDING = "binding thread"
    HANDLER = "informer handler"
    BACKOFF_FLUSHER = "backoff flusher"
    LEFTOVER_FLUSHER = "unschedulable flusher"
    CLEANER = "cache cleaner"
    TIMER = "Permit timer"
    EVICTION = "eviction thread"
    SESSION = "Volcano session loop"
    CACHE_WORKER = "Volcano cache worker"
    TEST = "test"


@dataclass(frozen=True, slots=True)
class Place:
    """Where a stack is in the framework. None stands for what its frames do not show."""

    thread: Thread | None
    phase: str | None
    plugin: str | None


# Projects, and layouts that their forks keep. A mere "scheduler" in a path proves nothing.
SCHEDULER_PACKAGE = re.compile(
    r"kubernetes/(?:pkg|plugin/pkg|test/integration)/scheduler"
    r"|kube-scheduler|scheduler-plugins|/coscheduling(?:/|$)"
    r"|(?:volcano|kube-batch)/pkg/\w*scheduler"
    r"|pkg/scheduler/(?:(?:framework|plugins|actions)(?:/|$)|(?:internal|backend)/(?:queue|cache|heap)$)"
)
SCHEDULER_FUNCTIONS = (
    "framework.CycleState.*",
    "framework.frameworkImpl.*",
    "volumebinding.VolumeBinding.*",
    "scheduler.Scheduler.[sS]cheduleOne",
    "scheduler.Scheduler.handleSchedulingFailure",
    "scheduler/api.NodeInfo.setNodeOthersResource",
    "scheduler/api.JobInfo.GetMinResources",
)

EXTENSION_POINTS = (
    "PreEnqueue", "PreFilter", "Filter", "PostFilter", "PreScore", "Score", "NormalizeScore",
    "Reserve", "Unreserve", "Permit", "PreBind", "Bind", "PostBind",
)  # fmt: skip


def _scheduler(*methods: str) -> tuple[str, ...]:
    return tuple(f"scheduler.*Scheduler.{method}" for method in methods)


def _framework(*methods: str) -> tuple[str, ...]:
    return tuple(f"scheduler/framework.*.{method}" for method in methods)


# The first phase that fits a frame is that frame's; the innermost frame with a phase decides.
PHASES: dict[str, tuple[str, ...]] = {
    "Unreserve": _framework("[rR]unReservePlugin*Unreserve", "[rR]unUnreservePlugin*"),
    "NormalizeScore": _framework("runScoreExtension", "[rR]unNormalizeScorePlugin*"),
    "AddPod": _framework("[rR]unPreFilterExtensionAddPod"),
    "RemovePod": _framework("[rR]unPreFilterExtensionRemovePod"),
    **{
        point: _framework(f"[rR]un{point}Plugin*")
        for point in EXTENSION_POINTS
        if point not in ("Unreserve", "NormalizeScore")
    },
    "Permit wait": _framework("WaitOnPermit"),
    "preemption dry run": ("scheduler.*[dD]ryRunPreemption", "scheduler.*[sS]electVictimsOnNode"),
    "snapshot refresh": ("scheduler/cache.*.Update*Snapshot", "scheduler/cache.SchedulerCache.Snapshot"),
    "assume": _scheduler("assume"),
    "Pop": ("scheduler.PriorityQueue.Pop",),
    "activation": ("scheduler.PriorityQueue.Activate",),
    "failure handling": (*_scheduler("*SchedulingFailure"), "scheduler.*MakeDefaultErrorFunc"),
    "assigned pod event": _scheduler("*PodToCache", "*PodInCache", "*PodFromCache"),
    "pending pod event": _scheduler("*Pod*SchedulingQueue"),
    "node event": (*_scheduler("*Node*Cache"), "scheduler/cache.SchedulerCache.*Node"),
    "pod event": (*_scheduler("addPod", "updatePod", "deletePod"), "scheduler/cache.SchedulerCache.*Pod"),
    "flush": ("scheduler.PriorityQueue.flush*",),
    "expiry": ("scheduler/cache.*.cleanup*AssumedPods",),
    "configuration": ("scheduler/framework.NewFramework", "scheduler.New"),
    "session opening": ("scheduler/framework.[oO]penSession",),
    "session closing": ("scheduler/framework.[cC]loseSession",),
}
PHASES["Filter"] += (*_scheduler("findNodesThatPassFilters"), "scheduler.*addNominatedPods")
VOLCANO_ACTION = ("scheduler/actions.*.Execute",)

# The first thread that fits any frame is the stack's, so those that others start come first.
THREADS: dict[Thread, tuple[str, ...]] = {
    Thread.BINDING: (
        *_scheduler("*[bB]indingCycle*", "bind"),
        *_framework("Run*BindPlugins", "WaitOnPermit"),
    ),
    Thread.BACKOFF_FLUSHER: ("scheduler.PriorityQueue.flushBackoffQCompleted",),
    Thread.LEFTOVER_FLUSHER: ("scheduler.PriorityQueue.flushUnschedulable*",),
    Thread.CLEANER: PHASES["expiry"],
    Thread.SCHEDULING: _scheduler("[sS]cheduleOne*", "schedulingCycle", "schedulePod", "Schedule"),
    Thread.SESSION: (*_scheduler("runOnce"), *VOLCANO_ACTION, *PHASES["session opening"]),
    Thread.HANDLER: ("tools/cache.processorListener.*", "tools/cache.*ResourceEventHandler*.On*"),
    Thread.CACHE_WORKER: ("scheduler/cache.SchedulerCache.process*", "scheduler/cache.SchedulerCache.run*"),
    Thread.STARTUP: PHASES["configuration"],
}
# Goroutines that run a closure of the function that started them.
CLOSURE_THREADS: dict[Thread, tuple[str, ...]] = {
    Thread.WORKER: ("workqueue.Parallelize*",),
    Thread.EVICTION: ("scheduler/preemption.*.prepareCandidateAsync",),
    Thread.TIMER: ("scheduler/framework.newWaitingPod",),
    Thread.BINDING: _scheduler("[sS]cheduleOne*"),
}
# For a stack whose outer frames were cut off.
THREAD_OF_PHASE = {
    **dict.fromkeys(("Filter", "Score", "NormalizeScore", "AddPod", "RemovePod"), Thread.WORKER),
    **dict.fromkeys(("PreFilter", "PostFilter", "PreScore", "Reserve", "Permit"), Thread.SCHEDULING),
    **dict.fromkeys(("snapshot refresh", "assume"), Thread.SCHEDULING),
    **dict.fromkeys(("PreBind", "Bind", "PostBind"), Thread.BINDING),
    **dict.fromkeys(("assigned pod event", "pending pod event", "node event", "pod event"), Thread.HANDLER),
}


def is_from_scheduler(report: Report) -> bool:
    """Whether the report comes from kube-scheduler, Volcano, or a fork or plugin of theirs."""
    symbols = {frame.symbol for stack in report.stacks for frame in (*stack.frames, *stack.created_by)}
    return any(
        SCHEDULER_PACKAGE.search(each.package) or each.matches(SCHEDULER_FUNCTIONS) for each in symbols
    )


def locate(stack: Stack) -> Place:
    frames = stack.program_frames
    phase, plugin = _phase(frames), None
    for frame in frames:
        owner, _, method = frame.symbol.name.rpartition(".")
        if owner and method in (*EXTENSION_POINTS, "OnSessionOpen") and not owner.startswith("instrumented"):
            plugin = f"{frame.symbol.package.rpartition('/')[2]}.{owner}"
            phase = phase or (method if method in EXTENSION_POINTS else None)
    return Place(_thread(stack, phase), phase, plugin)


def _phase(frames: Sequence[Frame]) -> str | None:
    for frame in frames:
        if frame.symbol.matches(VOLCANO_ACTION):
            return f"{frame.symbol.package.rpartition('/')[2]} action"
        if phase := next((name for name, fits in PHASES.items() if frame.symbol.matches(fits)), None):
            return phase
    return None


def _thread(stack: Stack, phase: str | None) -> Thread | None:
    frames = stack.program_frames
    started = [frame for frame in frames if frame.symbol.in_closure] + list(stack.created_by[:1])
    if thread := _first_fit(CLOSURE_THREADS, started) or _first_fit(THREADS, frames):
        return thread
    whole = (*stack.frames, *stack.created_by)
    if any(frame.symbol.package == "testing" or (frame.file or "").endswith("_test.go") for frame in whole):
        return Thread.TEST
    # Go names the creator at a stack's end. If that is there, nothing was cut and the thread is not ours.
    return None if stack.created_by else THREAD_OF_PHASE.get(phase or "")


def _first_fit(threads: Mapping[Thread, tuple[str, ...]], frames: Sequence[Frame]) -> Thread | None:
    fitting = (thread for thread, fits in threads.items() if any(f.symbol.matches(fits) for f in frames))
    return next(fitting, None)
