"""racecheck's section of pytest's terminal summary."""

from __future__ import annotations

from collections.abc import Sequence

import pytest

from racecheck.findings.model import Exploration, Finding, Report
from racecheck.report import terminal

LINES_SHOWN = 20


def write_summary(
    reporter: pytest.TerminalReporter,
    report: Report,
    strays: Sequence[Finding],
    excused: Sequence[Finding],
    problems: Sequence[str],
) -> None:
    """`strays` are errors that no running test could be failed for; `excused` ones met xfail or a rerun."""
    width, verbose = reporter.config.get_terminal_writer().fullwidth, reporter.config.get_verbosity() > 0

    def write(text: str, **style: bool) -> None:
        for line in terminal.wrapped(text, width):
            reporter.write_line(line, **style)

    reporter.section("racecheck")
    if strays:
        write("These fail the run, though no running test was at fault:", red=True, bold=True)
        reporter.write_line(f"\n{terminal.render_findings(strays, width)}\n")
    for group in terminal.folded(excused):
        tests = terminal.some_of(terminal.tests_of(group), 3)
        write(f"error, though {tests} did not fail: {terminal.one_line(group[:1])}", red=True)
    warnings = terminal.folded(each for each in report.findings if each.severity == "warning")
    for group in warnings if verbose else warnings[:LINES_SHOWN]:
        if verbose:
            reporter.write_line(terminal.render_finding(group[0], width))
            write(f"  Seen in {terminal.some_of(terminal.tests_of(group), 3) or 'no test'}")
            reporter.write_line("")
        else:
            write(f"warning: {terminal.one_line(group)}", yellow=True)
    if not verbose and len(warnings) > LINES_SHOWN:
        write(f"and {terminal.counted(len(warnings) - LINES_SHOWN, 'more warning')}", yellow=True)
    for line in _search_lines(report.explorations, verbose):
        write(line)
    for line in terminal.coverage_lines(report):
        write(line, yellow=line.startswith(terminal.ALARMS))
    for problem in problems:
        write(f"ERROR: {problem}", red=True)
    write(
        terminal.tally(report) + (" (-v shows them in full)" if warnings and not verbose else ""), bold=True
    )


def _search_lines(searches: Sequence[Exploration], verbose: bool) -> list[str]:
    """In a large suite, only a search with something to add keeps a line of its own."""
    plain = [] if verbose or len(searches) <= LINES_SHOWN else [each for each in searches if not each.notes]
    lines = [
        f"{each.test}: {terminal.exploration_line(each)}" for each in searches if each.notes or not plain
    ]
    if plain:
        schedules = terminal.counted(sum(each.schedules for each in plain), "schedule")
        lines.append(
            f"searched {schedules} of {terminal.counted(len(plain), 'test')}, all that differ for "
            f"{sum(each.exhaustive for each in plain)} of them (-v lists each)"
        )
    return lines
