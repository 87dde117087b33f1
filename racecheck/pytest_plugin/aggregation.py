"""Where the run is reported: adds up what every process told, and ends with one account."""

from __future__ import annotations

import shutil
from collections import Counter
from functools import cache
from pathlib import PurePath

import pytest

from racecheck.errors import UsageError
from racecheck.findings.baseline import IN_THE_AUDIT, OUTSIDE_TESTS, Entry
from racecheck.findings.model import KINDS, SCHEDULE_KINDS, Audit, Finding, Report
from racecheck.findings.notes import warning
from racecheck.pytest_plugin.repeated_failures import Failure, shorten_repeats
from racecheck.pytest_plugin.settings import Settings
from racecheck.pytest_plugin.shards import unsharded
from racecheck.pytest_plugin.summary import Summary, search_totals
from racecheck.pytest_plugin.worker_messages import WorkerMessage
from racecheck.report.accepting import Acceptor, Reach
from racecheck.report.files import write_reports
from racecheck.report.locations import by_location
from racecheck.report.paths import absolute_under, is_test_code
from racecheck.report.terminal import counted, places

FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
NARROWING_OPTIONS = ("lf", "stepwise", "collectonly", "setuponly", "ignore", "ignore_glob", "race_replay")
FEW_CONCURRENT = 0.1  # of the tests


def _identity(finding: Finding) -> tuple[str | None, ...]:
    return finding.test, finding.kind, finding.severity, finding.location, places(finding)


def _is_function(test: str) -> bool:
    """A doctest, whose file is the library's, has a dotted name or that of its module."""
    file, _, name = test.partition("::")
    return "." not in name and name != PurePath(file).stem


class Ledger:
    def __init__(self, config: pytest.Config, settings: Settings, judge: Acceptor) -> None:
        self._config, self._settings, self._judge = config, settings, judge
        self._report = Report(root=config.rootpath)
        self._counts: Counter[str] = Counter()
        self._strays: dict[tuple[str | None, ...], Finding] = {}
        self._known: set[tuple[str | None, ...]] = set()
        self._paths: dict[str, str] = {}
        self._matched: set[str] = set()
        self._unchecked_modules: set[str] = set()
        self._met: set[str] = set()
        self._passed: set[str] = set()
        self._failed: set[str] = set()
        self._problems: list[str] = []
        self._failures: list[Failure] = []

    @property
    def width(self) -> int:
        if self._config.pluginmanager.has_plugin("terminalreporter"):
            return self._config.get_terminal_writer().fullwidth
        return shutil.get_terminal_size().columns

    def take_outcome(self, report: pytest.TestReport, message: WorkerMessage | None) -> None:
        if message:
            self.take(message)
        self._met.add(test := unsharded(report.nodeid))
        if report.failed:
            self._failed.add(test)
            findings = message.findings if message else []
            if errors := [each for each in findings if each.severity == "error" and not each.accepted_by]:
                self._failures.append((report, errors))
        elif report.passed and report.when == "call":
            self._passed.add(test)

    def take(self, message: WorkerMessage) -> None:
        # Two shards of a test, or two attempts at it, may find the same.
        report = self._report
        told = {_identity(each): each for each in message.findings}
        new = [each for key, each in told.items() if key not in self._known]
        self._known.update(told)
        for each in message.strays:
            # Every worker imports the same modules, and so sees the same races at import.
            if (key := _identity(each)) not in self._strays:
                self._strays[key] = each
                new.append(each)
        for each in new:
            (report.accepted if each.accepted_by else report.findings).append(each)
        report.explorations += message.explorations
        report.not_instrumented |= message.not_instrumented
        report.notes += message.notes
        self._paths |= message.instrumented
        self._matched.update(message.matched_includes)
        self._unchecked_modules.update(message.unchecked_modules)
        self._counts.update(message.counts)

    def take_audit(self, audit: Audit, message: WorkerMessage, problem: str) -> None:
        self._report.audit = audit
        self._problems += [problem] if problem else []
        self.take(message)

    def close(self, session: pytest.Session) -> None:
        """Complete the report, write its files and the baseline, and settle the exit status."""
        report, stopped = self._report, self._stopped_early(session)
        report.instrumented = sorted(self._paths)
        for findings in (report.findings, report.accepted):
            findings.sort(key=lambda each: each.test or "")  # Workers finish in any order.
        reach = self._reach(whole=not stopped and not self._is_narrowed())
        report.notes = [*dict.fromkeys([*self._remarks(stopped), *report.notes])]
        report.notes += self._judge.account(report, reach)
        try:
            report.notes += self._judge.save(report, reach)
        except UsageError as error:
            self._problems.append(str(error))
        try:
            write_reports(report, self._settings.reports)
        except UsageError as error:
            self._problems.append(str(error))
        if self._config.getoption("verbose", 0) < 1:
            shorten_repeats(self._failures, self.width)
        if self._counts["internal_errors"]:
            session.exitstatus = pytest.ExitCode.INTERNAL_ERROR
        elif self._problems:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif self._stray_errors() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def summarise(self, reporter: pytest.TerminalReporter) -> None:
        root = self._config.rootpath
        functions = filter(_is_function, {test.partition("[")[0] for test in self._met})
        collected = {absolute_under(root, file) for file in {each.partition("::")[0] for each in functions}}

        @cache
        def is_test_file(file: str) -> bool:
            return file in collected or is_test_code(file, root, self._settings.includes)

        locations = by_location(self._report.findings, is_test_file)
        Summary(reporter, self._report, self._failed).write(locations, self._stray_errors(), self._problems)

    def _stray_errors(self) -> list[Finding]:
        return [each for each in self._strays.values() if each.severity == "error" and not each.accepted_by]

    def _stopped_early(self, session: pytest.Session) -> bool:
        unfinished = session.shouldstop or session.shouldfail or self._counts["unfinished"]
        ended = session.exitstatus in (*FINISHED, pytest.ExitCode.NO_TESTS_COLLECTED)
        return bool(unfinished or self._counts["internal_errors"] or not ended)

    def _is_narrowed(self) -> bool:
        config = self._config
        names_a_file = any(not (config.invocation_params.dir / each).is_dir() for each in config.args)
        narrowed = any(config.getoption(name, None) for name in NARROWING_OPTIONS)
        return bool(narrowed or names_a_file or self._counts["deselected"] or not self._met)

    def _reach(self, whole: bool) -> Reach:
        race = self._settings.race
        searched = {
            unsharded(each.test or "")
            for each in self._report.explorations
            if each.strategy not in ("none", "replay")
        }
        exhausted = {unsharded(each.test or "") for each in self._report.explorations if each.exhaustive}
        files_met = {test.partition("::")[0] for test in self._met}

        states = self._report.audit.states if self._report.audit else ()
        cleared = {each.name for each in states if each.verdict in ("locked", "unlocked") and each.schedules}

        def is_gone(test: str) -> bool:
            file, is_a_test, _ = test.partition("::")
            # A baseline above the root may also name the tests of another root.
            is_ours = is_a_test and self._judge.baseline_path.is_relative_to(self._config.rootpath)
            return file in files_met or bool(is_ours and not (self._config.rootpath / file).exists())

        def checked(entry: Entry, test: str) -> bool:
            if test == IN_THE_AUDIT:
                return whole and entry.location in cleared
            if test != OUTSIDE_TESTS and test not in self._met:
                return whole and is_gone(test)
            if entry.kind in SCHEDULE_KINDS:
                return test in exhausted and test in self._passed and test not in self._failed
            if not race or entry.modules & self._unchecked_modules:
                return False
            if test == OUTSIDE_TESTS:
                return whole and self._config.args_source != pytest.Config.ArgsSource.ARGS and self._at_root()
            return test in self._passed and test not in self._failed

        kinds = [kind for kind in KINDS if (searched or states if kind in SCHEDULE_KINDS else race)]
        return Reach(kinds, set(self._paths.values()), whole, checked)

    def _at_root(self) -> bool:
        return self._config.invocation_params.dir == self._config.rootpath

    def _remarks(self, stopped: bool) -> list[str]:
        counts = self._counts
        remarks: list[str] = [
            warning(f"--race-include={pattern} matched no module that was imported")
            for pattern in self._settings.includes
            if pattern not in self._matched
        ]
        if self._settings.race:
            loops = f", and {counts['asynchronous']} ran an event loop" * bool(counts["asynchronous"])
            remarks.append(
                f"{counts['threaded']} of {counted(counts['tests'], 'test')} started threads{loops}"
            )
        elif not (
            self._settings.explore
            or self._settings.audit
            or self._report.explorations
            or counts["unthreaded"]
        ):
            was_asked = self._config.pluginmanager.has_plugin("racecheck-explore")  # by a token or a marker
            remarks.append(
                warning("nothing was checked" + "; add --race or --race-explore" * (not was_asked))
            )
        if self._settings.predict:
            events, repeated = counted(counts["events"], "event"), counted(counts["repeated"], "test")
            remarks.append(f"prediction analysed {events}, and ran {repeated} again to confirm what it found")
        if counts["unthreaded"]:
            remarks.append(f"{counted(counts['unthreaded'], 'test')} started no thread and ran once")
        if counts["unthreaded"] or self._report.explorations:
            remarks += search_totals(self._report.explorations, counts["unthreaded"])
        remarks += self._on_few_concurrent()
        if counts["parents"]:
            remarks.append(f"{counted(counts['parents'], 'test')} started processes, which were not checked")
        if counts["crashes"] > counts["crashes_in_tests"]:
            remarks.append(warning("a worker crashed outside any test; races that it saw there are lost"))
        if stopped:
            remarks.append("not every test ran to its end")
        return remarks

    def _on_few_concurrent(self) -> list[str]:
        counts, searched = self._counts, {unsharded(each.test or "") for each in self._report.explorations}
        concurrent, tests = counts["concurrent"], counts["tests"]
        if self._settings.explore:
            concurrent, tests = len(searched), len(searched) + counts["unthreaded"]
        if concurrent >= FEW_CONCURRENT * tests:
            return []
        how_many = f"only {concurrent} of {tests} tests {'was' if concurrent == 1 else 'were'}"
        return [
            f"{how_many if concurrent else 'no test was'} concurrent, so this run says little about thread"
            " safety; --race-audit finds a library's thread bugs by running ordinary tests in pairs"
        ]
