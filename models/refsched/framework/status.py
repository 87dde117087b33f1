"""What a plugin answers."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum


class Code(IntEnum):
    SUCCESS = 0
    ERROR = 1
    UNSCHEDULABLE = 2
    UNSCHEDULABLE_AND_UNRESOLVABLE = 3
    WAIT = 4
    SKIP = 5
    PENDING = 6


_REJECTIONS = (Code.UNSCHEDULABLE, Code.UNSCHEDULABLE_AND_UNRESOLVABLE, Code.PENDING)


@dataclass(frozen=True, slots=True)
class Status:
    """Returning None from a plugin means success too. The framework fills `plugin`."""

    code: Code = Code.SUCCESS
    reasons: tuple[str, ...] = ()
    plugin: str = ""
    timeout: float = 0.0

    @staticmethod
    def error(*reasons: str) -> Status:
        return Status(Code.ERROR, reasons)

    @staticmethod
    def unschedulable(*reasons: str) -> Status:
        return Status(Code.UNSCHEDULABLE, reasons)

    @staticmethod
    def unresolvable(*reasons: str) -> Status:
        """Unschedulable, and preemption would not help."""
        return Status(Code.UNSCHEDULABLE_AND_UNRESOLVABLE, reasons)

    @staticmethod
    def pending(*reasons: str) -> Status:
        return Status(Code.PENDING, reasons)

    @staticmethod
    def skip() -> Status:
        return Status(Code.SKIP)

    @staticmethod
    def wait(seconds: float) -> Status:
        """From Permit: hold the pod until it is allowed or rejected, for at most this long."""
        return Status(Code.WAIT, timeout=seconds)

    @property
    def message(self) -> str:
        return ", ".join(self.reasons)

    @property
    def is_success(self) -> bool:
        return self.code is Code.SUCCESS

    @property
    def is_rejected(self) -> bool:
        return self.code in _REJECTIONS

    def with_plugin(self, plugin: str) -> Status:
        return Status(self.code, self.reasons, plugin, self.timeout)


@dataclass
class NodeStatuses:
    """Why each node was refused. `absent` stands for the nodes that Filter never saw."""

    explicit: dict[str, Status] = field(default_factory=dict)
    absent: Status = field(default=Status(Code.UNSCHEDULABLE_AND_UNRESOLVABLE))

    def get(self, node_name: str) -> Status:
        return self.explicit.get(node_name, self.absent)

    def summary(self, node_count: int) -> str:
        """kube-scheduler's count of reasons, sorted as text, as it does."""
        counts = Counter(reason for status in self.explicit.values() for reason in status.reasons)
        if len(self.explicit) < node_count:
            counts.update(dict.fromkeys(self.absent.reasons, node_count - len(self.explicit)))
        return unavailable(node_count, ", ".join(sorted(f"{count} {why}" for why, count in counts.items())))


def unavailable(node_count: int, cause: str) -> str:
    return f"0/{node_count} nodes are available:" + (f" {cause}." if cause else "")
