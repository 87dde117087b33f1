"""A scenario: calls before the threads, in the threads and after them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

STATE, COPY, OTHER = TARGETS = ("state", "copy", "other")
"""The object under test, its clone, and a second object for methods that take one of their own class."""


@dataclass(frozen=True)
class Argument:
    """A recipe, since each run needs a value that no earlier run has changed."""

    source: str
    build: Callable[[], object] = field(compare=False, repr=False)
    needs: tuple[object, ...] = field(default=(), compare=False)
    """The classes that `source` names."""


PEER = Argument("...", lambda: ...)
"""The other one of `state` and `other`."""


@dataclass(frozen=True)
class Operation:
    name: str
    """A property's setter has `=` after its name."""
    kind: Literal["method", "property", "setter", "field", "clone"] = field(default="method", compare=False)
    keywords: tuple[str | None, ...] = field(default=(), compare=False)
    """For each argument, the name to pass it by, or None."""

    def apply(self, target: Any, values: list[object]) -> object:
        if self.kind == "setter":
            setattr(target, self.name[:-1], values[0])
            return None
        member = getattr(target, self.name)
        if self.kind in ("property", "field"):
            return member
        if not self.keywords:
            return member(*values)
        pairs = [*zip(self.keywords, values, strict=False)]
        return member(
            *(each for name, each in pairs if not name), **{name: each for name, each in pairs if name}
        )


class Call(NamedTuple):
    operation: Operation
    arguments: tuple[Argument, ...] = ()
    on: str = STATE

    def __str__(self) -> str:
        name, kind = self.operation.name, self.operation.kind
        peer = OTHER if self.on == STATE else STATE
        shown = [peer if each == PEER else each.source for each in self.arguments]
        if kind == "setter":
            return f"{self.on}.{name[:-1]} = {shown[0]}"
        if kind in ("property", "field"):
            return f"{self.on}.{name}"
        for index, keyword in enumerate(self.operation.keywords[: len(shown)]):
            shown[index] = f"{keyword}={shown[index]}" if keyword else shown[index]
        return f"{f'{COPY} = ' if kind == 'clone' else ''}{self.on}.{name}({', '.join(shown)})"

    def source(self) -> str:
        name = self.operation.name if self.on == STATE else f"{self.on}.{self.operation.name}"
        # The last arguments go by the keywords that follow the name.
        name = " ".join([name, *filter(None, self.operation.keywords)])
        words = [repr(name), *(each.source for each in self.arguments)]
        return f"({', '.join(words)}{'' if self.arguments else ','})"


Calls = tuple[Call, ...]


class Scenario(NamedTuple):
    """Calls are numbered in the order of `calls`."""

    before: Calls = ()
    threads: tuple[Calls, ...] = ()
    after: Calls = ()

    @property
    def calls(self) -> Calls:
        return (*self.before, *(call for thread in self.threads for call in thread), *self.after)

    def lanes(self) -> Iterator[range]:
        """The numbers of each thread's calls."""
        start = len(self.before)
        for thread in self.threads:
            yield range(start, start := start + len(thread))

    @property
    def clones(self) -> bool:
        return any(call.operation.kind == "clone" for call in self.calls)

    def is_coherent(self) -> bool:
        """Whether the copy is made once, and before every call on it."""
        made = False
        for stage in (
            *([call] for call in self.before),
            sum(self.threads, ()),
            *([call] for call in self.after),
        ):
            if not made and any(call.on == COPY for call in stage):
                return False
            made |= any(call.operation.kind == "clone" for call in stage)
        return sum(call.operation.kind == "clone" for call in self.calls) <= 1
