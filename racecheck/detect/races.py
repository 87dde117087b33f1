"""Turns the races that the core saw into findings."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from types import CodeType
from typing import NamedTuple

from racecheck.detect.places import describe_access, frames_of, qualified, tags_at
from racecheck.findings.model import Access, Finding, Kind
from racecheck.findings.rules import CURES, GUARDS, Race, classify
from racecheck.findings.touches import Extent, Tag, Touch
from racecheck.shadow import _core
from racecheck.shadow.effects import Mark
from racecheck.sync.threads import ThreadInfo

AN_ATTRIBUTE, A_GLOBAL, A_CELL, AN_ITEM = range(4)
MANGLING = re.compile(r"\._[A-Z]\w*?(?=__\w)")
LOOPS_BY_INDEX = ("__iter__", "__reversed__")  # of the `Sequence` mixin


class Record(NamedTuple):
    slot: int
    time: int
    context: int
    tags: int
    extent: int
    item: int


class Sighting(NamedTuple):
    """A race as check.c reports it. `dependent` is a later write that may derive from `second`."""

    sort: int
    owner: str
    key: str | int | bytes | None
    label: str | None
    one_location: bool
    first: Record
    second: Record
    dependent: Record | None


def _got_what_it_passes(write: int, caller: CodeType, call: int) -> bool:
    """Whether a setter's caller took its argument from a read of the location that is written."""
    if not (read := _core.source_of(write)):
        return True
    site, stack, _ = _core.context(read)
    if site and stack and stack[0][0] is caller and site.tags & Tag.RELAYED:
        return True
    return any(
        code is caller and (instruction == call or tags_at(code, instruction) & Tag.RELAYED)
        for code, instruction in stack[1:]
    )


def _touch(record: Record) -> Touch:
    """A getter's read and a setter's write mean what their callers do with them."""
    tags, stack = record.tags, _core.context(record.context)[1]
    passing = tags & (Tag.HANDED | Tag.RETURNED)
    for code, instruction in stack[1:]:
        if not passing:
            break
        if not _core.code_mark(code):  # such as a decorator's wrapper
            continue
        callers = tags_at(code, instruction)
        if callers & Tag.RELAYS and not _got_what_it_passes(record.context, code, instruction):
            callers &= ~Tag.RELAYS.value
        tags |= callers & (GUARDS if passing == Tag.RETURNED else Tag.UPDATES | Tag.RELAYS)
        if (
            passing == Tag.RETURNED
            and _core.code_mark(code) == Mark.BORROWED
            and code.co_name in LOOPS_BY_INDEX
        ):
            tags |= Tag.ITERATES
        passing &= callers
    return Touch(tags | (Tag.UPDATES if tags & Tag.RELAYS else 0), record.extent, record.item)


def _is_own_finalizer(record: Record) -> bool:
    """Whoever drops an object's last reference follows all who held one."""
    site, stack, _ = _core.context(record.context)
    return bool(site and site.text.startswith("self")) and any(code.co_name == "__del__" for code, _ in stack)


def _name_of(sighting: Sighting) -> tuple[str, str]:
    """The variable or container, as its source spells it, and the item in it."""
    name, item = _mangled_name_of(sighting)
    return MANGLING.sub(".", name), item


def _mangled_name_of(sighting: Sighting) -> tuple[str, str]:
    if sighting.sort == A_CELL:
        return str(sighting.key), ""
    if sighting.sort != AN_ITEM:
        return f"{sighting.label or sighting.owner}.{sighting.key!s}", ""
    names = []
    for record in (sighting.first, sighting.second):
        site, stack, _ = _core.context(record.context)
        if site and site.text and stack:
            names.append(qualified(site.text, stack[0][0].co_qualname))
    # The choice must not depend on which thread came first.
    name = sighting.label or max(names, key=lambda each: ("." in each, each), default=f"a {sighting.owner}")
    shows_key = sighting.one_location and sighting.key is not None
    return name, f"[{_shorten(sighting.key)}]" if shows_key else ""


def _shorten(key: object) -> str:
    text = hex(key) if isinstance(key, int) and key.bit_length() > 128 else repr(key)
    return text if len(text) <= 40 else f"{text[:37]}..."


def _verb(touch: Touch, is_item: bool) -> str:
    if touch.tags & Tag.ITERATES:
        return "iterates over"
    if touch.tags & Tag.CHANGES:
        return "adds to"
    if not touch.writes:
        return "tests" if touch.tags & GUARDS else "reads"
    if touch.tags & Tag.UPDATES:
        return "updates"
    if touch.extent & Extent.REMOVES:
        return "removes from" if is_item else "deletes"
    if is_item and touch.extent & Extent.RESHAPES:
        return "adds to" if touch.extent & Extent.INSERTS else "reorders"
    return "writes"


def _message(kind: Kind, location: str, race: Race, accesses: tuple[Access, ...], one_thread: bool) -> str:
    whole = race.is_item and not race.one_location
    verbs = [_verb(touch, whole) for touch in (race.first, race.second)]
    if one_thread:
        return f"{accesses[0].thread} {verbs[0]} {location} during its own loop over it"
    first, second = (f"{access.thread} {verb}" for access, verb in zip(accesses, verbs, strict=True))
    message = f"{first} {location} and {second} it, in no fixed order"
    return message + ("; an update can be lost" if kind == "lost-update" else "")


def _finding(sighting: Sighting, location: str, thread_of: Callable[[int, int], ThreadInfo]) -> Finding:
    dependent = sighting.dependent
    fed = dependent is not None and bool(_touch(dependent).tags & Tag.UPDATES)
    first, second = _touch(sighting.first), _touch(sighting.second)
    race = Race(
        first, second, sighting.one_location, sighting.sort == AN_ITEM, sighting.label is not None, fed
    )
    kind, severity = classify(race)
    records = (sighting.first, sighting.second)
    threads = [thread_of(record.slot, record.time) for record in records]
    accesses = tuple(
        describe_access("write" if record.extent & Extent.WRITES else "read", record.context, thread)
        for record, thread in zip(records, threads, strict=True)
    )
    message = _message(kind, location, race, accesses, threads[0] is threads[1])
    if (
        fed
        and dependent
        and kind == "lost-update"
        and (frames := frames_of(_core.context(dependent.context)[1]))
    ):
        message += f" when line {frames[0].line} writes back what was read"
    cure = "Loop over a copy, or build a new container." if threads[0] is threads[1] else CURES[kind]
    if set(accesses[0].locks) & set(accesses[1].locks) and threads[0] is not threads[1]:
        cure += " The locks that both sides name are different objects, or held only for reading."
    return Finding(kind, severity, location, message, accesses, cure=cure)


class RaceLog:
    """Reports each pair of lines once, and no warning about a location or lines that have an error."""

    def __init__(self) -> None:
        self._reported: set[tuple[object, ...]] = set()
        self._in_error: set[object] = set()

    def new_findings(
        self, sightings: Iterable[Sighting], thread_of: Callable[[int, int], ThreadInfo]
    ) -> list[Finding]:
        named = ((each, *_name_of(each)) for each in sightings if not _is_own_finalizer(each.second))
        found = [(name, _finding(each, name + item, thread_of)) for each, name, item in named]
        found.sort(key=lambda entry: (entry[1].severity != "error", entry[1].kind == "unsynchronized-access"))
        new = []
        for name, finding in found:
            lines = frozenset((access.file, access.line) for access in finding.accesses)
            if finding.severity == "error":
                self._in_error |= {name, lines}
            elif name in self._in_error or lines in self._in_error:
                continue
            if (name, lines, finding.severity) not in self._reported:
                self._reported.add((name, lines, finding.severity))
                new.append(finding)
        return new
