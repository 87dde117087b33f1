"""For a command, in any package, whose result is a report.

def add_arguments(parser):
    commands.add_report_arguments(parser)
    commands.add_search_arguments(parser)

def run(options):
    with commands.output_aside(options):
        result = racecheck.explore(scenario, seed=options.seed, seconds=options.seconds)
    return commands.finish(options, result.findings, [result.exploration()])
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from racecheck.findings.model import Exploration, Finding, Report
from racecheck.report import files

__all__ = ["add_report_arguments", "add_search_arguments", "finish", "output_aside"]


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--report FILE`. A path that cannot be written raises `UsageError` before anything runs."""
    parser.add_argument(
        "--report",
        action="append",
        default=[],
        type=_report_path,
        metavar="FILE",
        help="write a .json, .sarif or .html report; repeatable",
    )


def add_search_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--seconds`, `--seed` and `--replay`, which are None unless given."""
    parser.add_argument("--seconds", type=float, metavar="S", help="search for at most this long")
    parser.add_argument("--seed", type=int, metavar="N", help="the seed of the search")
    parser.add_argument("--replay", metavar="TOKEN", help="run the one schedule that a failure printed")


@contextlib.contextmanager
def output_aside(options: argparse.Namespace) -> Iterator[None]:
    """Under `--json`, send what the checked code prints to standard error."""
    if not options.json:
        yield
        return
    stdout = sys.stdout
    stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def finish(
    options: argparse.Namespace,
    findings: Iterable[Finding],
    explorations: Iterable[Exploration] = (),
    notes: Iterable[str] = (),
) -> int:
    """Print the report, as JSON under `--json`, write its files, and return the exit status.

    `notes` are lines about what was and was not checked.
    """
    from racecheck.instrument.session import instrumenter

    report = Report(
        [*findings], [*explorations], sorted(instrumenter.instrumented), dict(instrumenter.failed), [*notes]
    )
    files.deliver(report, options.report, as_json=options.json, text_to=sys.stdout)
    return 1 if report.errors else 0


def _report_path(text: str) -> Path:
    path = Path(text).expanduser().absolute()
    files.check_writable(path)
    return path
