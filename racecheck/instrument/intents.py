"""The rules that tag an access with what its function means to do with it.

`flow.py` walks a function and tells an `Intents` of each read, test, write and fragile operation.
Locations are compared by spelling, with local variables numbered anew at each assignment.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

from racecheck.findings.touches import Tag

ReadKind = Literal[
    "value", "item", "member", "size", "index", "snapshot", "whole", "call", "argument", "store"
]
MAX_ORIGINS = 40
MODULE = "<module>"  # the owner of a call of a plain function


@dataclass
class Tags:
    """By node. A truth test or a read of a whole container has none, and is kept under its operand's."""

    of: defaultdict[ast.AST, int] = field(default_factory=lambda: defaultdict(int))
    of_truth: defaultdict[ast.AST, int] = field(default_factory=lambda: defaultdict(int))
    of_whole: defaultdict[ast.AST, int] = field(default_factory=lambda: defaultdict(int))
    aliases: dict[ast.AST, ast.AST] = field(default_factory=dict)  # from a local to the attribute it copies


@dataclass(eq=False, slots=True)
class Read:
    kind: ReadKind
    node: ast.AST
    owner: str = ""  # the container or object
    key: str | None = None
    location: str = ""
    is_truth_test: bool = False
    compared_with: tuple[str, ...] = ()
    fetched_from: tuple[str, ...] = ()  # for a copy: where its container came from


@dataclass(slots=True)
class Value:
    """An expression: its spelling, the reads that it derives from, and those that it merely copies."""

    spelling: str
    origins: tuple[Read, ...] = ()
    copies: tuple[Read, ...] = ()
    read: Read | None = None
    view_of: str | None = None
    missing: tuple[tuple[bool, str], ...] = ()  # for a test: each outcome that finds a location unfilled

    @property
    def names(self) -> tuple[str, ...]:
        """Its spelling, and those of the locations that it was fetched from."""
        return (self.view_of or self.spelling, *(read.location for read in self.copies))


@dataclass
class Branch:
    """What is known on the way to the current statement."""

    guards: dict[str, tuple[Read, ...]] = field(default_factory=dict)  # the latest tests, by subject
    conditions: tuple[Read, ...] = ()  # the reads that chose this branch, since a lock was last taken
    missing: set[str] = field(default_factory=set)  # locations that were found unfilled
    stored: set[str] = field(default_factory=set)
    filled: dict[str, ast.AST] = field(default_factory=dict)  # lazy fills, by each spelling of their object
    locked: bool = False

    def copy(self) -> Branch:
        return Branch(
            *(dict(self.guards), self.conditions, set(self.missing), set(self.stored), dict(self.filled)),
            self.locked,
        )

    def guard_with(self, store: Read) -> None:
        self.guards[store.owner] = merged(self.guards.get(store.owner, ()), (store,))

    def follow(self, test: Value, outcome: bool) -> Branch:
        self.conditions = merged(self.conditions, test.origins)
        self.missing.update(location for when, location in test.missing if when == outcome)
        return self


def merged(*groups: tuple[Read, ...]) -> tuple[Read, ...]:
    reads = sum(groups, ()) if len(groups) < 4 else tuple(chain.from_iterable(groups))
    return reads if len(reads) < 2 else tuple(dict.fromkeys(reads))[-MAX_ORIGINS:]


def is_integer(spelling: str | None) -> bool:
    return spelling is not None and spelling.lstrip("-").isdigit()


def _copies_whole(read: Read) -> bool:
    return read.kind in ("snapshot", "whole") or (read.key or "").startswith("Slice(")


def item_location(owner: str, key: str) -> str:
    """`x.__dict__['a']` is `x.a`."""
    if owner.endswith(".__dict__") and key.startswith("'"):
        return f"{owner.removesuffix('__dict__')}{key[1:-1]}"
    return f"{owner}[{key}]"


class Intents:
    def __init__(self, tags: Tags, getters: dict[str, set[str]]) -> None:
        self.tags = tags
        self.getters = getters
        self.branch = Branch()
        self.tested: set[str] = set()
        self.deciding: tuple[Read, ...] = ()  # values compared to choose the current branch
        self.protected = False  # inside a `try` that expects the operation to fail

    def tag(self, read: Read, tag: Tag) -> None:
        table = self.tags.of_whole if read.kind == "whole" else self.tags.of
        (self.tags.of_truth if read.is_truth_test else table)[read.node] |= int(tag)

    def mark(self, node: ast.AST, tag: Tag) -> None:
        self.tags.of[node] |= int(tag)

    def _behind(self, call: Read) -> list[str]:
        """The locations that a getter's result comes from."""
        prefix = "" if call.owner == MODULE else f"{call.owner}."
        return [prefix + name for name in self.getters.get(call.key or "", ())]

    def test(self, reads: tuple[Read, ...]) -> None:
        """The latest test is the guard: an earlier one that it repeats only saves time."""
        found: defaultdict[str, list[Read]] = defaultdict(list)
        for read in reads:
            if read.location:
                found[read.location].append(read)
                self.tested.add(read.location)
            if read.kind not in ("value", "argument"):
                found[read.owner].append(read)
            for location in self._behind(read) if read.kind == "call" else ():
                found[location].append(read)
        for subject, new in found.items():
            # Which key a helper method asks about is not known, so it may repeat any other test.
            if any(
                each.kind == "call" and each.owner != subject
                for each in (*new, *self.branch.guards.get(subject, ()))
            ):
                self.branch.guards.pop(subject, None)
            keys = {read.key for read in new}
            others = (
                old
                for old in self.branch.guards.get(subject, ())
                if old.key is not None and old.key not in keys
            )
            self.branch.guards[subject] = merged(
                tuple(old for old in others if old.location != subject), tuple(new)
            )

    def _guards_of_value(self, location: str) -> list[Read]:
        return [guard for guard in self.branch.guards.get(location, ()) if guard.location == location]

    def dereference(self, value: Value) -> None:
        """An attribute of `value` is used, or it is called: that fails if it has become None."""
        if value.read and value.read.location and not self.protected:
            if value.read.location in self.branch.stored:
                self.tag(value.read, Tag.DEREFERENCES)
            for guard in self._guards_of_value(value.read.location):
                self.tag(guard, Tag.DEREFERENCES)
                self.tag(value.read, Tag.DEREFERENCES)

    def require_attribute(self, node: ast.AST, location: str) -> None:
        for guard in self._guards_of_value(location):
            if guard.kind == "member" and not self.protected:
                self.tag(guard, Tag.CHECKS)
                self.mark(node, Tag.CHECKS)

    def require_item(self, node: ast.AST, owner: str, key: Value | None, removes: bool) -> None:
        """An operation that raises if the item is gone. Without a key, any item will do."""
        spelling = key.spelling if key else None
        chosen_by = [read for read in key.origins if read.owner == owner] if key else []
        relevant = [read for read in chosen_by if read.kind in ("size", "index", "snapshot")]
        for guard in self.branch.guards.get(owner, ()):
            if guard.kind == "store":
                applies = guard.key == spelling
            elif guard.location == owner or guard.kind == "call" or key is None:
                applies = True
            elif guard.kind == "size":
                applies = is_integer(spelling) or spelling in guard.compared_with
            else:
                applies = guard.key == spelling
            if applies:
                relevant.append(guard)
        for guard in relevant:
            picks = guard.kind == "index" or (guard.kind == "item" and guard.owner == owner and removes)
            self.tag(guard, Tag.FILLS if self.protected else Tag.CHECKS | Tag.PICKS if picks else Tag.CHECKS)
            if not self.protected and guard.location != owner:
                self.mark(node, Tag.CHECKS | Tag.PICKS if picks and removes else Tag.CHECKS)

    def change_in_place(self, node: ast.AST, container: Value) -> None:
        for read in container.copies:
            self.tag(read, Tag.CHANGES)
        self.finish(node, container)

    def finish(self, node: ast.AST, changed: Value | None = None) -> None:
        """`node` may be finishing the work of a lazy fill. It surely is, if it changes the stored object.

        Under a lock that is not enough, since every other use of the object may take the lock too.
        """
        for spelling, fill in self.branch.filled.items():
            names = changed.names if changed and not self.branch.locked else ()
            surely = any(f"{name}.".startswith((f"{spelling}.", f"{spelling}[")) for name in names)
            self.mark(fill, Tag.PUBLISHES if surely else Tag.UNFINISHED)
            self.mark(node, Tag.FINISHES)

    def remove(self, node: ast.AST, owner: str, key: str) -> None:
        """It counts as a removal even in a run where the item is not there yet."""
        self.mark(node, Tag.CLEARS)
        for read in self.branch.conditions:
            if (read.owner, read.key) == (owner, key):
                self.tag(read, Tag.CLEARS)

    def insert(self, node: ast.AST, owner: str, key: str) -> None:
        """The thread's own store guards a later use of that key."""
        self.branch.guard_with(Read("store", node, owner, key))

    def change(self, owner: str, key: str | None) -> None:
        """A change of a container that cannot fail."""
        for guard in self.branch.guards.get(owner, ()):
            if (
                guard.owner == owner
                and guard.kind not in ("call", "store")
                and (key is None or guard.key in (key, None))
            ):
                self.tag(guard, Tag.FILLS)

    def store_item(self, node: ast.Subscript, owner: str, key: Value, value: Value) -> None:
        self.change(owner, key.spelling)
        self.write(node, item_location(owner, key.spelling), value)
        if not isinstance(node.slice, ast.Slice):
            self.insert(node, owner, key.spelling)
        for read in merged(key.origins, value.origins):
            if read.owner != owner:
                continue
            if isinstance(node.slice, ast.Slice):
                if read in value.origins and read.kind in (
                    "item",
                    "snapshot",
                    "whole",
                ):  # items[:] = items[-10:]
                    self.mark(node, Tag.UPDATES)
                    self.tag(read, Tag.FEEDS)
            elif read.kind == "size" and not read.is_truth_test and not read.compared_with:
                self.tag(read, Tag.PICKS)  # ids[name] = len(ids)

    def write(self, node: ast.AST, location: str, value: Value) -> None:
        self.branch.stored.add(location)
        if location in self.branch.missing:
            self.branch.filled.update(dict.fromkeys(filter(None, (location, value.spelling)), node))
        guards = self._guards_of_value(location)
        for guard in guards:
            self.tag(guard, Tag.FILLS)
        for read in value.origins:
            if read.kind == "argument":
                self.mark(node, Tag.HANDED)
            elif read.kind == "call":
                if location.startswith(tuple(self._behind(read))):
                    self.mark(node, Tag.RELAYS)
            # Storing back a value that was tested and found good is a lazy fill.
            elif read.location == location and not (read in value.copies and location in self.tested):
                self.mark(node, Tag.UPDATES)
                self.replace_copied(node, location, value.origins)
                # A later test of the location, as in compare-and-swap, answers for a stale read.
                later = [guard for guard in guards if vars(guard.node)["lineno"] > vars(read.node)["lineno"]]
                for source in later or [read]:
                    self.tag(source, Tag.FEEDS)
                # Of two threads that run `if self.free >= n: self.free -= n`, the second may only read.
                if deciding := [guard for guard in self.deciding if guard.location == location]:
                    self.tag(max(deciding, key=lambda guard: vars(guard.node)["lineno"]), Tag.PICKS)

    def replace_copied(self, node: ast.AST, location: str, reads: tuple[Read, ...]) -> None:
        for copy in reads:
            if location in copy.fetched_from and _copies_whole(copy):
                self.mark(node, Tag.UPDATES)
                self.tag(copy, Tag.FEEDS)

    def clear(self, node: ast.AST, owner: str, kept: tuple[Read, ...]) -> None:
        """Emptying a container after copying or testing it loses what came in between."""
        self.mark(node, Tag.CLEARS)
        for read in self.branch.conditions:
            if owner in (read.owner, *(self._behind(read) if read.kind == "call" else ())):
                self.mark(node, Tag.DISCARDS)
                self.tag(read, Tag.DISCARDS | Tag.FILLS | Tag.CLEARS)
        for read in kept:
            if read.owner == owner and _copies_whole(read):
                self.mark(node, Tag.UPDATES)

    def pass_on(self, node: ast.AST, receiver: str | None, arguments: tuple[Read, ...]) -> None:
        """A call that may be a setter, given these values."""
        for read in arguments:
            if read.kind == "argument":
                self.mark(node, Tag.HANDED)
            elif read.owner == receiver and read.kind in ("value", "item", "call"):
                self.mark(node, Tag.RELAYS)
                self.tag(read, Tag.RETURNED | Tag.RELAYED)

    def give_back(self, value: Value) -> None:
        for read in value.origins:
            if read.kind != "argument":
                self.tag(read, Tag.RETURNED)
