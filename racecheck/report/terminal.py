"""Findings and summaries as plain text."""

from __future__ import annotations

import os
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence

from racecheck.findings.model import Access, Exploration, Finding, Frame, Report

CALLERS_SHOWN = 4
NAMES_SHOWN = 8
SCHEDULE_KINDS = ("deadlock", "livelock", "failing-schedule")


def printable(text: str) -> str:
    """Users' text must not move the cursor or recolour the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def short_path(path: str) -> str:
    inside = os.getcwd().rstrip(os.sep) + os.sep
    return path.removeprefix(inside).rpartition(f"site-packages{os.sep}")[2]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _place(frame: Frame | Access) -> str:
    return f"{short_path(frame.file)}:{frame.line} in {frame.function}"


def _wrapped(text: str, width: int, indent: str = "  ") -> list[str]:
    return textwrap.wrap(
        printable(text),
        max(width, 40),
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _access_lines(access: Access, knows_locks: bool) -> list[str]:
    locks = ", ".join(access.locks) or "no lock"
    holding = f", holding {locks}" if knows_locks else ""
    lines = [f"  {access.op} by {access.thread}{holding}", f"    {_place(access)}"]
    if access.source:
        lines.append(f"      {access.source}")
    lines += [f"    called from {_place(frame)}" for frame in access.stack[1 : 1 + CALLERS_SHOWN]]
    lines += [f"    thread started at {_place(frame)}" for frame in access.thread_started[:1]]
    return [printable(line) for line in lines]


def render_finding(finding: Finding, width: int = 100) -> str:
    first, *others = finding.message.splitlines() or [""]
    lines = [printable(f"{finding.kind} on {finding.location} ({finding.severity})"), *_wrapped(first, width)]
    lines += [f"  {printable(line)}" for line in others]
    for access in finding.accesses:
        lines += ["", *_access_lines(access, finding.kind not in SCHEDULE_KINDS)]
    if finding.schedule:
        from racecheck.report.schedule import render_schedule

        lines += ["", render_schedule(finding.schedule, width)]
    if finding.cure:
        # Later lines are commands to paste, which wrapping would break.
        advice, *commands = finding.cure.splitlines()
        lines += ["", *_wrapped(advice, width), *(f"    {printable(line)}" for line in commands)]
    return "\n".join(lines)


def render_findings(findings: Sequence[Finding], width: int = 100) -> str:
    """In full for the first of each kind on a location; the others there get a line each."""
    groups: dict[tuple[str, str, str | None], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.kind, finding.location, finding.replay), []).append(finding)
    parts = []
    for first, *others in groups.values():
        also = [f"  Also between {_places(each)}" for each in others if each.accesses]
        parts.append("\n".join([render_finding(first, width), *also]))
    return "\n\n".join(parts)


def _places(finding: Finding) -> str:
    places = sorted({(short_path(access.file), access.line) for access in finding.accesses})
    return printable(" and ".join(f"{file}:{line}" for file, line in places))


def one_line_each(findings: Iterable[Finding]) -> list[str]:
    """A finding that several tests repeat is one line."""
    repeats = Counter(
        printable(f"{each.kind} on {each.location} at {_places(each)}".removesuffix(" at "))
        for each in findings
    )
    return [line if count == 1 else f"{line} ({count} times)" for line, count in repeats.items()]


def coverage_lines(report: Report) -> list[str]:
    """What was and was not checked."""
    packages = sorted({name.partition(".")[0] for name in report.instrumented})
    if packages:
        more = f" and {len(packages) - NAMES_SHOWN} more" if len(packages) > NAMES_SHOWN else ""
        lines = [
            f"instrumented {counted(len(report.instrumented), 'module')}: {', '.join(packages[:NAMES_SHOWN])}{more}"
        ]
    else:
        lines = ["WARNING: no module was instrumented, so no access was checked"]
    lines += [
        f"not instrumented: {name}: {reason}" for name, reason in sorted(report.not_instrumented.items())
    ]
    return [printable(line) for line in (*lines, *report.notes)]


def tally(report: Report) -> str:
    return f"{counted(len(report.errors), 'error')}, {counted(len(report.findings) - len(report.errors), 'warning')}"


def exploration_line(search: Exploration) -> str:
    if search.strategy == "none":
        return printable("; ".join(search.notes))
    outcome = "all that differ" if search.exhaustive else "not all that there are"
    line = f"searched {counted(search.schedules, 'schedule')} ({outcome}) with {search.strategy} in {search.seconds:.2f} s"
    return printable("; ".join([line, *search.notes]))


def render_report(report: Report, width: int = 100) -> str:
    """For a command: every finding in full, then what was checked."""
    findings = [render_findings(report.findings, width), ""] if report.findings else []
    account = [*map(exploration_line, report.explorations), *coverage_lines(report), tally(report)]
    return "\n".join([*findings, *(f"racecheck: {line}" for line in account)])
