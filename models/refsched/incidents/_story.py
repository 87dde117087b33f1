"""Retells a schedule of thousands of steps in a few rows: what each thread did to which pod and node."""

from __future__ import annotations

import json
import linecache
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from types import FrameType

from racecheck.commands import Finding, Step
from refsched.incidents._doings import STOPPING, doings

MOST_ROWS = 70
RACES = " (races)"
SCENARIO = "scenario"
_ACCESS = re.compile(r"(?:(reads|iterates|looks for .* in)|writes|changes|deletes) ([\w.]+)")
_ON_NODE = re.compile(r"(runs .*) on nodes? (.*)")


@dataclass(frozen=True)
class Moment:
    step: Step
    doings: list[str]
    functions: list[str]


def label(frame: FrameType) -> str:
    """All that `retell` needs of a step's stack, as the text that goes before its action."""
    functions, outer = [], frame
    while outer.f_back:
        functions.append(outer.f_code.co_qualname)
        outer = outer.f_back
    return json.dumps([doings(frame), functions])


def _moment(step: Step) -> Moment:
    if not step.action.startswith("[["):
        return Moment(step, [], [])
    (words, functions), end = json.JSONDecoder().raw_decode(step.action)
    return Moment(replace(step, action=step.action[end + len(": ") :]), words, functions)


def _abridged(rows: list[Step]) -> list[Step]:
    """A long story loses its middle, but never a side of the race."""
    if len(rows) <= MOST_ROWS:
        return rows
    head, middle = MOST_ROWS // 2, []
    for races, group in groupby(rows[head:-head], lambda row: RACES in row.action):
        run = list(group)
        middle += run if races else [Step(run[0].thread, f"... {len(run)} more rows, of all threads")]
    return [*rows[:head], *middle, *rows[-head:]]


def retell(finding: Finding, own_file: str, is_race: bool) -> Finding:
    """Of single accesses, the story keeps those that race, and those in `own_file` that threads share."""
    moments = [_moment(step) for step in finding.schedule]
    details = _shared_in(moments, own_file)
    if is_race and (racing := _racing(moments, finding)):
        details |= dict.fromkeys(racing, RACES)
        end = max(racing) + 1
    else:
        end = next((at for at, each in enumerate(moments) if STOPPING in each.doings), len(moments))
    rows = _abridged(list(_merged(_rows(moments[:end], details))))
    accesses = finding.accesses
    if accesses and (raised := accesses[0]).op == "raise":
        # The scheduler passes a crash on to the scenario, but it is the thread that crashed that matters.
        thread = moments[end].step.thread if end < len(moments) else raised.thread
        accesses = (replace(raised, thread=thread), *accesses[1:])
        what = "fails its check" if raised.source.startswith("assert") else "crashes"
        rows.append(Step(thread, what, raised.file, raised.line, raised.function, raised.source))
    return replace(
        finding,
        accesses=tuple(replace(each, thread=_renamed(each.thread)) for each in accesses),
        schedule=tuple(
            replace(row, thread=_renamed(row.thread), switch=_renamed(row.switch)) for row in rows
        ),
    )


def _renamed(text: str) -> str:
    return text.replace("MainThread", SCENARIO)


def _shared_in(moments: Sequence[Moment], file: str) -> dict[int, str]:
    """The writes to what threads share, and the reads that tell something new."""
    places, written = defaultdict[str, list[int]](list), set()
    for at, each in enumerate(moments):
        if each.step.file == file and (access := _ACCESS.match(each.step.action)):
            places[access[2]].append(at)
            if not access[1] and not each.step.function.endswith(".__init__"):
                written.add(access[2])
    kept = {}
    for name in written:
        steps = [moments[at].step for at in places[name]]
        if len({step.thread for step in steps}) == 1:
            continue
        told: set[str] = set()
        for at, step, following in zip(places[name], steps, [*steps[1:], None], strict=True):
            if not _is_read(step):
                told.clear()
            elif step.action in told or (following and _line_of(following) == _line_of(step)):
                continue
            told.add(step.action)
            kept[at] = ""
    return kept


def _is_read(step: Step) -> bool:
    access = _ACCESS.match(step.action)
    return bool(access and access[1])


def _line_of(step: Step) -> tuple[str, str, int]:
    return step.thread, step.file, step.line


def _racing(moments: Sequence[Moment], finding: Finding) -> list[int]:
    """The last step that fits each side: the schedule ends with the race."""
    # A line reads its way to the object, and may go on beyond it. The race is where it names the location.
    field = "".join(re.findall(r"\w+", re.sub(r"\[[^]]*\]", "", finding.location))[-1:])
    racing = []
    for access in finding.accesses[:2]:
        fitting = [
            (field in found[2], at)
            for at, each in enumerate(moments)
            if _line_of(each.step) == (access.thread, access.file, access.line)
            and {frame.function for frame in access.stack} <= {*each.functions}
            and (found := _ACCESS.match(each.step.action))
            and bool(found[1]) == (access.op == "read")
        ]
        racing += [max(fitting)[1]] if fitting else []
    return racing


def _rows(moments: Sequence[Moment], details: dict[int, str]) -> Iterator[Step]:
    current: dict[str, list[str]] = {}
    last, preemption = "", ""
    for at, moment in enumerate(moments):
        step, before = moment.step, current.get(moment.step.thread, [])
        if at and f"{(previous := moments[at - 1]).step.thread} is preempted" in step.switch:
            is_midway = previous.doings or previous.step.thread == last
            preemption = f"{previous.step.thread} is preempted" if is_midway else preemption
        common = next(
            (depth for depth, words in enumerate(moment.doings) if before[depth : depth + 1] != [words]),
            len(moment.doings),
        )
        current[step.thread] = moment.doings
        told = [Step(step.thread, words) for words in moment.doings[common:]]
        if at in details:
            source = linecache.getline(step.file, step.line).strip()
            told.append(replace(step, action=step.action + details[at], source=source, switch=""))
        if told and common and step.thread != last:
            told.insert(0, Step(step.thread, f"(still {moment.doings[0]})"))
        for row in told:
            yield replace(row, switch="" if preemption == f"{step.thread} is preempted" else preemption)
            last, preemption = step.thread, ""


def _merged(rows: Iterator[Step]) -> Iterator[Step]:
    """One row for a repeat, and for a plugin that one thread runs on node after node."""
    held = next(rows, None)
    if held is None:
        return
    for row in rows:
        if row.thread == held.thread and not row.switch:
            if replace(held, switch="") == row:
                continue
            one, other = _ON_NODE.fullmatch(held.action), _ON_NODE.fullmatch(row.action)
            if one and other and one[1] == other[1]:
                held = replace(held, action=f"{one[1]} on nodes {one[2]}, {other[2]}")
                continue
        yield held
        held = row
    yield held
