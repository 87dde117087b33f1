"""Findings as plain data. Field names are the keys of the JSON report."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Kind = Literal[
    "lost-update",
    "check-then-act",
    "mutated-while-iterating",
    "unsynchronized-access",
    "lock-order",
    "deadlock",
    "livelock",
    "failing-schedule",
]
Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Access:
    """One side of a finding. Stacks run from the innermost frame outwards."""

    op: str
    thread: str
    file: str
    line: int
    function: str
    stack: tuple[Frame, ...] = ()
    locks: tuple[str, ...] = ()
    source: str = ""
    thread_started: tuple[Frame, ...] = ()

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Access:
        stacks = {key: tuple(Frame(**frame) for frame in data[key]) for key in ("stack", "thread_started")}
        return cls(**data | stacks | {"locks": tuple(data["locks"])})


@dataclass(frozen=True)
class Step:
    """One row of a schedule: what a thread did, and why it had the turn if it took it from another."""

    thread: str
    action: str
    file: str = ""
    line: int = 0
    function: str = ""
    source: str = ""
    switch: str = ""


@dataclass(frozen=True)
class Finding:
    kind: Kind
    severity: Severity
    location: str
    message: str
    accesses: tuple[Access, ...] = ()
    test: str | None = None
    replay: str | None = None
    cure: str = ""
    schedule: tuple[Step, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Finding:
        accesses = tuple(map(Access.from_json, data["accesses"]))
        schedule = tuple(Step(**step) for step in data["schedule"])
        return cls(**data | {"accesses": accesses, "schedule": schedule})


@dataclass(frozen=True)
class Exploration:
    """How much of one test was searched. `notes` name whatever escaped control."""

    test: str | None
    strategy: str
    schedules: int
    exhaustive: bool
    seconds: float
    notes: tuple[str, ...] = ()


@dataclass
class Report:
    """All that one run found, and what it did and did not check."""

    findings: list[Finding] = field(default_factory=list)
    explorations: list[Exploration] = field(default_factory=list)
    instrumented: list[str] = field(default_factory=list)
    not_instrumented: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]
