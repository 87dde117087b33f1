"""What an incident is made of."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from racecheck import UsageError
from refsched.framework.interfaces import PluginFactory
from refsched.scheduler.parts import Parts

Kind = Literal["data-race", "concurrent-map", "panic", "fatal", "deadlock"]


@dataclass(frozen=True, kw_only=True)
class Signature:
    """One way in which an incident shows in a Go report.

    A frame pattern is `folders.Name`, as in `scheduler/cache.Snapshot.Get`. The folders must occur in the
    import path in that order, with any others around them; `*` is any package. The name is `Function` or
    `Type.Method`, with shell wildcards, and covers its closures and generic instances.
    """

    kinds: tuple[Kind, ...]
    at: tuple[str, ...]
    """The fault is in one of these functions."""
    under: tuple[str, ...] = ()
    """If given, the same stack passes through one of these."""
    against: tuple[str, ...] = ()
    """If given, the other side of a race, when the report still has it, passes through one of these."""
    role: str | None = None
    """If given, the stack has this role, such as `running`."""
    message: str = ""
    """If given, a regular expression found in the report's headline, when it still has one."""
    same_fault: bool = True
    """False if such a report only lies in the incident's code, and may have another cause."""

    def __post_init__(self) -> None:
        for name in ("kinds", "at", "under", "against"):
            if isinstance(value := getattr(self, name), str):
                raise UsageError(f"{name} takes a tuple: write {name}=({value!r},)")
        if unknown := set(self.kinds) - set(get_args(Kind)):
            raise UsageError(f"unknown kind of report {min(unknown)!r}; use {', '.join(get_args(Kind))}")


@dataclass(frozen=True, kw_only=True)
class Version:
    """A scheduler, as its differences from today's: `Scheduler(cluster, **version.arguments)`."""

    name: str = ""
    parts: Parts = field(default_factory=Parts)
    plugins: tuple[PluginFactory, ...] = ()

    @property
    def arguments(self) -> dict[str, Any]:
        return {"parts": self.parts, "plugins": self.plugins}


@dataclass(frozen=True, kw_only=True)
class Incident:
    """A reported bug. `references` are issues and pull requests, as `owner/repo#N`."""

    name: str
    title: str
    references: tuple[str, ...]
    description: str = ""
    signatures: tuple[Signature, ...] = ()
    faulty: tuple[Version, ...] = ()
    """The versions that have the fault, the reported one first."""
    fixed: Version = field(default_factory=Version)

    def to_json(self) -> dict[str, object]:
        return {"name": self.name, "title": self.title, "references": list(self.references)}
