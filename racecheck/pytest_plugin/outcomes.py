"""Where tests run: judges findings, fails their test, and puts them on its report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from os import getpid
from pathlib import Path
from typing import Any, NoReturn

import pytest

from racecheck import dependencies
from racecheck.dependencies.pytest import check_that_code_is_supplied, kept_outcomes
from racecheck.findings.model import SCHEDULE_KINDS, Exploration, Finding
from racecheck.findings.notes import warning
from racecheck.instrument.session import instrumenter
from racecheck.pytest_plugin.aggregation import Ledger
from racecheck.pytest_plugin.command_lines import with_search_command
from racecheck.pytest_plugin.settings import Settings
from racecheck.pytest_plugin.shards import ShardPlugin, unsharded
from racecheck.pytest_plugin.worker_messages import WorkerMessage
from racecheck.report import terminal
from racecheck.report.accepting import Acceptor


class Collector:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self.config = config
        self.settings = settings
        self.judge = Acceptor(
            config.rootpath,
            strict=settings.strict,
            baseline=settings.baseline,
            update=settings.update_baseline,
            flag="--race-update-baseline",
        )
        self.ledger = Ledger(config, settings, self.judge)
        self.shards = ShardPlugin(settings)
        self._news = WorkerMessage()
        self._pending: dict[str, WorkerMessage] = {}
        self._unlogged: list[tuple[pytest.TestReport, WorkerMessage]] = []
        self._modules_told = 0
        self._process = getpid()
        self.before_finish: list[Callable[[], None]] = []

    @property
    def counts(self) -> Counter[str]:
        return self._news.counts

    @property
    def is_worker(self) -> bool:
        return hasattr(self.config, "workeroutput")

    @property
    def width(self) -> int:
        """A worker has no terminal, so it is told the controller's width."""
        told: int | None = getattr(self.config, "workerinput", {}).get("racecheck_width")
        return told or self.ledger.width

    def add(
        self, item: pytest.Item, findings: Iterable[Finding], explorations: Sequence[Exploration] = ()
    ) -> None:
        """Attach these to the item's next report, which fails if there is an error among them."""
        pending = self._pending.setdefault(item.nodeid, WorkerMessage())
        pending.findings += [self._judged(each, item, explorations) for each in findings]
        pending.explorations += [replace(each, test=item.nodeid) for each in explorations]

    def add_stray(self, finding: Finding, item: pytest.Item | None) -> None:
        """It belongs to no test, or to one that is over. An error fails the run instead."""
        self._news.strays.append(self._judged(finding, item))

    def note(self, *notes: str) -> None:
        self._news.notes += notes

    def _judged(
        self, finding: Finding, item: pytest.Item | None, searches: Sequence[Exploration] = ()
    ) -> Finding:
        ignored = bool(item and item.get_closest_marker("race_ignore"))
        finding = self.judge.judge(replace(finding, test=unsharded(item.nodeid) if item else None), ignored)
        return with_search_command(finding, self.settings, item, searches) if item else finding

    def _take_news(self, pending: WorkerMessage | None) -> WorkerMessage:
        news, self._news = self._news, WorkerMessage()
        if pending:
            news.absorb(pending)
        if len(instrumenter.instrumented) != self._modules_told:
            modules = instrumenter.instrumented.copy()
            news.instrumented.update(islice(modules.items(), self._modules_told, None))
            news.matched_includes = sorted(instrumenter.selection.matched)
            news.not_instrumented = instrumenter.failed.copy()
            self._modules_told = len(modules)
        return news

    def last_news(self) -> WorkerMessage:
        """All that is still untold, even of a test that was cut short."""
        if instrumenter.instrumented or self.settings.race:
            instrumenter.account_for_other_loaders()
        self._reclaim_unlogged()
        news = self._take_news(None)
        while self._pending:
            pending = self._pending.popitem()[1]
            news.strays += pending.findings
            news.explorations += pending.explorations
        news.instrumented, news.not_instrumented = (
            instrumenter.instrumented.copy(),
            instrumenter.failed.copy(),
        )
        news.matched_includes = sorted(instrumenter.selection.matched)
        news.unchecked_modules = self.judge.unchecked_modules(instrumenter.instrumented)
        return news

    def _reclaim_unlogged(self) -> None:
        """A plugin that retries a test may drop the reports of its earlier attempts."""
        for report, news in self._unlogged:
            vars(report).pop("racecheck", None)
            self._news.absorb(news)
        self._unlogged.clear()

    def pytest_runtest_logstart(self) -> None:
        self._reclaim_unlogged()

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> None:
        """Tests are the project's own even where they are installed."""
        if parent.session.isinitpath(file_path, with_parents=True) or file_path.match("test*.py"):
            instrumenter.selection.files.add(str(file_path))

    def pytest_collection_finish(self) -> None:
        check_that_code_is_supplied()  # Another plugin may have undone it.
        _stop_if_a_dependency_changed()

    def pytest_runtest_logfinish(self) -> None:
        _stop_if_a_dependency_changed()

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self.counts["deselected"] += len(items)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        # A race in setup waits for the call, so that the test still runs.
        waits = call.when == "setup" and call.excinfo is None
        pending = None if waits else self._pending.pop(item.nodeid, None)
        text, fails = self._decide(item, call, pending.findings) if pending else ("", False)
        report = yield
        if text and not (fails and text in report.longreprtext):
            report.sections.append(("racecheck", text))
        # In the process that reports, the rest of the news can wait for the end.
        if (pending or self.is_worker or getpid() != self._process) and (news := self._take_news(pending)):
            vars(report)["racecheck"] = news.pack(self.config.rootpath)
            self._unlogged.append((report, news))
        return report

    def _decide(
        self, item: pytest.Item, call: pytest.CallInfo[None], findings: list[Finding]
    ) -> tuple[str, bool]:
        """The errors as text, and whether they became the call's failure."""
        errors = [each for each in findings if each.severity == "error" and not each.accepted_by]
        known = [
            each
            for each in findings
            if each.kind in SCHEDULE_KINDS and each.accepted_by and each.kind != "timing-assumption"
        ]
        text = terminal.render_findings(errors, self.width)
        fails = bool(text) and (call.excinfo is None or call.excinfo.errisinstance(pytest.skip.Exception))
        if fails:
            # A failure of its own, rather than a changed outcome, so that xfail, -x and --lf all apply.
            call.excinfo = _raised(lambda: pytest.fail(text, pytrace=False))
            # A `TestCase` keeps its outcomes on the item, where a skip would override ours.
            if kept := kept_outcomes(item):
                kept[:] = [each for each in kept if not each.errisinstance(pytest.skip.Exception)]
        elif known and not errors:
            # The search ended at this schedule, so the test has not passed either.
            reason = f"racecheck: {known[0].kind} accepted by the {known[0].accepted_by[0]}"
            call.excinfo = _raised(lambda: pytest.xfail(reason))
        return text, fails

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        packed = getattr(report, "racecheck", None)
        # By what it carries, since a subtest's report is a copy.
        self._unlogged = [each for each in self._unlogged if vars(each[0]).get("racecheck") != packed]
        if not self.is_worker:
            message = WorkerMessage.unpack(packed, self.config.rootpath) if packed else None
            self.ledger.take_outcome(report, message)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["racecheck_width"] = self.width

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self.counts["crashes"] += error is not None
        if packed := getattr(node, "workeroutput", {}).pop("racecheck", None):
            self.ledger.take(WorkerMessage.unpack(packed, self.config.rootpath))

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str) -> None:
        self.note(warning(f"a worker crashed in {crashitem}, which was therefore not checked"))
        self.counts.update(["unfinished", "crashes_in_tests"])

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """After the project's own hooks, which may race too, and before the summary."""
        try:
            return (yield)
        finally:
            self.finish(session)

    def finish(self, session: pytest.Session) -> None:
        for step in self.before_finish:
            step()
        if self.is_worker:
            vars(self.config)["workeroutput"]["racecheck"] = self.last_news().pack(self.config.rootpath)
        else:
            self.ledger.take(self.last_news())
            self.ledger.close(session)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self.is_worker:
            self.ledger.summarise(terminalreporter)


def _stop_if_a_dependency_changed() -> None:
    for error in dependencies.failures:
        raise error


def _raised(outcome: Callable[[], NoReturn]) -> pytest.ExceptionInfo[BaseException]:
    try:
        outcome()
    except pytest.fail.Exception:
        return pytest.ExceptionInfo.from_current()
