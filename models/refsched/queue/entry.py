"""A pod's entry in the queue."""

from __future__ import annotations

from racecheck import watch
from refsched.api.objects import Pod


@watch
class QueuedPodInfo:
    """Has no lock: it belongs to the part of the queue that holds it, or to the thread that popped it."""

    def __init__(self, pod: Pod, timestamp: float) -> None:
        self.pod = pod
        self.timestamp = timestamp  # when it was last queued
        self.initial_attempt_timestamp: float | None = None
        self.attempts = 0
        self.unschedulable_count = 0
        self.consecutive_errors_count = 0
        self.unschedulable_plugins: tuple[str, ...] = ()
        self.pending_plugins: tuple[str, ...] = ()
        self.gating_plugin = ""
        self.gating_message = ""

    @property
    def rejectors(self) -> tuple[str, ...]:
        return self.unschedulable_plugins + self.pending_plugins

    def __repr__(self) -> str:
        return f"<QueuedPodInfo {self.pod.key}>"
