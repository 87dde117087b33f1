"""Carries findings on test reports, so that xdist brings them home, and ends the run with one account."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Generator, Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pytest

from racecheck.errors import UsageError
from racecheck.findings.model import Exploration, Finding, Report
from racecheck.instrument.session import instrumenter
from racecheck.pytest_plugin.settings import Settings
from racecheck.report import terminal
from racecheck.report.files import write_report


class Collector:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self.config = config
        self.settings = settings
        self.report = Report()
        self.counts: Counter[str] = Counter()
        self._matched: set[str] = set()
        self._pending: dict[str, Report] = {}
        self._unwritten: list[str] = []

    def enable_exploring(self) -> None:
        if not self.config.pluginmanager.has_plugin("racecheck-explore"):
            from racecheck.pytest_plugin.exploring import ExplorePlugin

            self.config.pluginmanager.register(
                ExplorePlugin(self.config, self.settings, self), "racecheck-explore"
            )

    def add(
        self, item: pytest.Item, findings: Iterable[Finding], explorations: Iterable[Exploration] = ()
    ) -> None:
        """Attach these to the item's next report, which fails if there is an error among them."""
        findings, explorations = self._judged(findings, item.nodeid), [*explorations]
        if item.get_closest_marker("race_ignore"):
            self.counts["ignored"] += len(findings)
            findings = []
        if findings or explorations:
            pending = self._pending.setdefault(item.nodeid, Report())
            pending.findings += findings
            pending.explorations += [replace(each, test=item.nodeid) for each in explorations]

    def add_outside_tests(self, findings: Iterable[Finding]) -> None:
        self._merge(self._judged(findings, None))

    def _judged(self, findings: Iterable[Finding], test: str | None) -> list[Finding]:
        return [
            replace(each, test=test, severity="error" if self.settings.strict else each.severity)
            for each in findings
        ]

    def _merge(self, findings: list[Finding]) -> None:
        # Every worker imports the same modules, and so sees the same races at import.
        known = (
            set(terminal.one_line_each(each for each in self.report.findings if each.test is None))
            if findings
            else set()
        )
        self.report.findings += [each for each in findings if terminal.one_line_each([each])[0] not in known]

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> None:
        """Tests are the project's own even where they are installed."""
        if parent.session.isinitpath(file_path, with_parents=True) or file_path.match("test*.py"):
            instrumenter.selection.files.add(str(file_path))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        pending = self._pending.pop(item.nodeid, None)
        if pending is None:
            return (yield)
        text = terminal.render_findings(pending.errors, shutil.get_terminal_size().columns)
        # A failure of its own, rather than a changed outcome, so that xfail, -x and --lf all apply.
        fails = bool(text) and (call.excinfo is None or call.excinfo.errisinstance(pytest.skip.Exception))
        if fails:
            try:
                pytest.fail(text, pytrace=False)
            except pytest.fail.Exception:
                call.excinfo = pytest.ExceptionInfo.from_current()
        report = yield
        if text and not (fails and text in report.longreprtext):
            report.sections.append(("racecheck", text))
        vars(report)["racecheck"] = _pack(pending)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if packed := getattr(report, "racecheck", None):
            unpacked = _unpack(packed)
            self.report.findings += unpacked.findings
            self.report.explorations += unpacked.explorations

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if not (output := getattr(node, "workeroutput", {}).get("racecheck")):
            self.report.notes.append("a worker crashed: the test that it was running was not checked")
            return
        theirs = _unpack(output["report"])
        self._merge(theirs.findings)
        self._take_account(theirs.instrumented, theirs.not_instrumented)
        self.report.notes += theirs.notes
        self.counts.update(output["counts"])
        self._matched.update(output["matched"])

    def _take_account(self, instrumented: Iterable[str], failed: dict[str, str]) -> None:
        self.report.instrumented = sorted({*self.report.instrumented, *instrumented})
        self.report.not_instrumented |= failed

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if instrumenter.instrumented or self.settings.race:
            instrumenter.account_for_other_loaders()
        self._take_account(instrumenter.instrumented, instrumenter.failed)
        self._matched |= instrumenter.selection.matched
        if hasattr(self.config, "workeroutput"):
            outside = replace(self.report, findings=self._outside_tests(), explorations=[])
            self.config.workeroutput["racecheck"] = {
                "report": _pack(outside),
                "counts": dict(self.counts),
                "matched": sorted(self._matched),
            }
            return
        self.report.notes = [*dict.fromkeys([*self._remarks(), *self.report.notes])]
        if (
            any(each.severity == "error" for each in self._outside_tests())
            and session.exitstatus == pytest.ExitCode.OK
        ):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        for path in self.settings.reports:
            try:
                write_report(self.report, path)
            except UsageError as error:
                self._unwritten.append(f"ERROR: {error}")
                session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _outside_tests(self) -> list[Finding]:
        return [each for each in self.report.findings if each.test is None]

    def _remarks(self) -> list[str]:
        remarks = [
            f"WARNING: --race-include={pattern} matched no module that was imported"
            for pattern in self.settings.includes
            if pattern not in self._matched
        ]
        if self.settings.race:
            remarks.append(
                f"{self.counts['threaded']} of {terminal.counted(self.counts['tests'], 'test')} started threads"
            )
        elif not self.config.pluginmanager.has_plugin("racecheck-explore") and not self.report.explorations:
            remarks.append("WARNING: nothing was checked; add --race or --race-explore")
        if once := self.counts["unthreaded"]:
            remarks.append(f"{terminal.counted(once, 'test')} started no thread and ran once")
        if self.counts["ignored"]:
            remarks.append(f"{terminal.counted(self.counts['ignored'], 'finding')} ignored by race_ignore")
        return remarks

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        write, report = terminalreporter.write_line, self.report
        terminalreporter.section("racecheck")
        if outside := [each for each in self._outside_tests() if each.severity == "error"]:
            write("Outside any test, at import or in a thread left running:", red=True)
            write(terminal.render_findings(outside, shutil.get_terminal_size().columns) + "\n")
        warnings = [each for each in report.findings if each.severity == "warning"]
        if self.config.get_verbosity() > 0 and warnings:
            write(terminal.render_findings(warnings, shutil.get_terminal_size().columns) + "\n")
        else:
            for line in terminal.one_line_each(warnings):
                write(f"warning: {line}", yellow=True)
        for search in report.explorations:
            write(f"{terminal.printable(search.test or '')}: {terminal.exploration_line(search)}")
        for line in (*terminal.coverage_lines(report), *self._unwritten):
            write(line, yellow=line.startswith(("WARNING", "not instrumented")), red=line.startswith("ERROR"))
        hint = " (-v shows them in full)" if warnings and self.config.get_verbosity() <= 0 else ""
        write(terminal.tally(report) + hint, bold=True)


def _pack(report: Report) -> dict[str, Any]:
    return asdict(report)


def _unpack(data: dict[str, Any]) -> Report:
    findings = [Finding.from_json(each) for each in data["findings"]]
    explorations = [Exploration(**each | {"notes": tuple(each["notes"])}) for each in data["explorations"]]
    return Report(**data | {"findings": findings, "explorations": explorations})
