"""Findings and summaries as plain text."""

from __future__ import annotations

import os
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TextIO

from racecheck.findings.baseline import steady_location
from racecheck.findings.model import SCHEDULE_KINDS, Access, Exploration, Finding, Frame, Report
from racecheck.findings.notes import Note, as_note, note, warning
from racecheck.report.paths import short_path
from racecheck.report.schedule import render_schedule
from racecheck.report.text import printable

CALLERS_SHOWN = 4
NAMES_SHOWN = 8
NARROWEST = 40

RED, YELLOW, PLAIN = "\x1b[1;31m", "\x1b[33m", "\x1b[0m"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some_of(names: Sequence[str], most: int = NAMES_SHOWN, separator: str = ", ") -> str:
    return separator.join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def place(frame: Frame | Access) -> str:
    return f"{short_path(frame.file)}:{frame.line} in {frame.function}"


def wrapped(text: str, width: int, indent: str = "", hanging: str = "  ") -> list[str]:
    """A word stays whole, so that a long path can still be clicked."""
    return textwrap.wrap(
        printable(text),
        max(width, NARROWEST),
        initial_indent=indent,
        subsequent_indent=indent + hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )


def holding(finding: Finding, access: Access) -> str:
    """A failed schedule does not know which locks were held, nor does a finding about asyncio."""
    if (finding.kind in SCHEDULE_KINDS or not finding.knows_locks) and not access.locks:
        return ""
    return f"holding {', '.join(access.locks) or 'no lock'}"


def _access_lines(finding: Finding, access: Access, width: int) -> list[str]:
    heading = ", ".join(filter(None, [f"{access.op} by {access.thread}", holding(finding, access)]))
    lines = [*wrapped(heading, width, "  ", "    "), *wrapped(place(access), width, "    ")]
    if access.source:
        source, room = f"      {printable(access.source)}", max(width, NARROWEST)
        lines.append(source if len(source) <= room else f"{source[: room - 3]}...")
    context = [f"called from {place(frame)}" for frame in access.stack[1 : 1 + CALLERS_SHOWN]]
    context += [f"thread started at {place(frame)}" for frame in access.thread_started[:1]]
    return lines + [line for text in context for line in wrapped(text, width, "    ")]


def _painted(lines: list[str], colour: str) -> list[str]:
    return [f"{colour}{line}{PLAIN}" for line in lines] if colour else lines


def render_finding(finding: Finding, width: int = 100, coloured: bool = False) -> str:
    heading = wrapped(f"{finding.kind} on {finding.location} ({finding.severity})", width, hanging="    ")
    lines = _painted(heading, (RED if finding.severity == "error" else YELLOW) * coloured)
    for paragraph in (*finding.message.split("\n"), finding.origin):
        margin = " " * (2 + len(paragraph) - len(paragraph.lstrip(" ")))
        lines += wrapped(paragraph.lstrip(" "), width, margin, "")
    for access in finding.accesses:
        lines += ["", *_access_lines(finding, access, width)]
    if finding.schedule:
        lines += ["", render_schedule(finding.schedule, width)]
    if finding.cure:
        lines += ["", *wrapped(finding.advice, width, "  ", "")]
        lines += [f"    {printable(line)}" for line in finding.commands]  # Wrapping would break them.
    return "\n".join(lines)


def _by_location(findings: Sequence[Finding]) -> list[list[Finding]]:
    groups: dict[tuple[str, ...], list[Finding]] = {}
    for each in findings:
        key = (each.kind, each.severity, each.location, each.replay or "", each.origin)
        groups.setdefault(key, []).append(each)
    return list(groups.values())


def render_findings(findings: Sequence[Finding], width: int = 100, coloured: bool = False) -> str:
    """In full for the first of each kind on a location; the others there get a line each."""
    parts = []
    for first, *others in _by_location(findings):
        elsewhere = dict.fromkeys(places(each) for each in others if places(each) != places(first))
        also = [line for pair in elsewhere for line in wrapped(f"Also at {pair}", width, "  ")]
        parts.append("\n".join([render_finding(first, width, coloured), *also]))
    return "\n\n".join(parts)


def places(finding: Finding) -> str:
    lines = sorted({(short_path(access.file), access.line) for access in finding.accesses})
    return " and ".join(f"{file}:{line}" for file, line in lines)


def folded(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Groups of findings that differ only in their test, their threads or their key; errors first."""
    groups: dict[tuple[object, ...], list[Finding]] = {}
    for each in findings:
        lines = sorted({(access.file, access.line) for access in each.accesses})
        key = (each.severity, tuple(lines), each.kind, steady_location(each), each.replay or "")
        groups.setdefault(key, []).append(each)
    return [sorted(groups[key], key=lambda each: each.test or "") for key in sorted(groups)]


def tests_of(group: Iterable[Finding]) -> list[str]:
    return list(dict.fromkeys(test for each in group for test in each.tests or [each.test] if test))


def one_line(group: Sequence[Finding]) -> str:
    first, tests = group[0], tests_of(group)
    line = f"{first.kind} on {first.location} at {places(first)}".removesuffix(" at ")
    return line + (f" (in {len(tests)} tests)" if len(tests) > 1 else "")


def module_lines(report: Report) -> list[Note]:
    """Which modules were instrumented."""
    packages = sorted({name.partition(".")[0] for name in report.instrumented})
    if packages:
        return [Note(f"instrumented {counted(len(report.instrumented), 'module')}: {some_of(packages)}")]
    return [] if report.from_source else [warning("no module was instrumented, so no access was checked")]


def uninstrumented_lines(report: Report) -> list[Note]:
    modules = sorted(report.not_instrumented.items())
    return [note(f"not instrumented: {name}: {why}", is_warning=True) for name, why in modules]


def coverage_lines(report: Report, lists_modules: bool = True) -> list[Note]:
    """What was and was not checked."""
    modules = module_lines(report) if lists_modules else []
    lines = [*modules, *uninstrumented_lines(report), *map(as_note, report.notes)]
    return [note(printable(each), each.is_warning) for each in lines]


def tally(report: Report) -> str:
    errors = len(report.errors)
    return f"{counted(errors, 'error')}, {counted(len(report.findings) - errors, 'warning')}"


def exploration_line(search: Exploration) -> str:
    if search.strategy == "none":
        return printable("; ".join(search.notes))
    outcome = "exhaustive" if search.exhaustive else "a sample"
    schedules = counted(search.schedules, "schedule")
    line = f"searched {schedules} ({outcome}) with the strategy {search.strategy} in {search.seconds:.2f} s"
    return printable("; ".join([line, *search.notes]))


def render_report(
    report: Report, width: int = 100, *, lists_modules: bool = True, coloured: bool = False
) -> str:
    """For a command: every finding in full, then what was checked."""
    findings = [render_findings(report.findings, width, coloured), ""] if report.findings else []
    coverage = coverage_lines(report, lists_modules or not report.instrumented)
    total, shown = tally(report), len(_by_location(report.findings))
    if shown < len(report.findings):
        total += f" (shown as {shown}: those on one location are shown together)"
    account = map(as_note, [*map(exploration_line, report.explorations), *coverage, total])
    lines = (
        _painted(wrapped(f"racecheck: {e}", width), YELLOW * (coloured and e.is_warning)) for e in account
    )
    return "\n".join([*findings, *chain.from_iterable(lines)])


def print_report(report: Report, stream: TextIO, *, lists_modules: bool = True) -> None:
    wanted = os.environ.get("FORCE_COLOR") or (stream.isatty() and os.environ.get("TERM") != "dumb")
    width, coloured = (
        shutil.get_terminal_size((100, 24)).columns,
        bool(wanted and not os.environ.get("NO_COLOR")),
    )
    text = render_report(report, width, lists_modules=lists_modules, coloured=coloured)
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
