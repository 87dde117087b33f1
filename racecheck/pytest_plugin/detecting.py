"""`--race`: runs the detector, and gives each test the findings of its own setup, call and teardown."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from racecheck.detect.detector import detector
from racecheck.errors import InternalError
from racecheck.findings.model import Finding
from racecheck.pytest_plugin.collecting import Collector


class DetectPlugin:
    def __init__(self, config: pytest.Config, collector: Collector) -> None:
        self.collector = collector
        self.threads_before = 0
        detector.start()
        config.add_cleanup(detector.stop)

    def findings(self) -> list[Finding]:
        try:
            return detector.findings()
        except Exception as error:
            raise InternalError(
                "racecheck failed while it read its findings; your tests are not at fault"
            ) from error

    def between_tests(self) -> None:
        self.collector.add_outside_tests(self.findings())
        detector.checkpoint()
        self.threads_before = detector.threads_started

    def pytest_runtest_logstart(self) -> None:
        self.between_tests()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        self.collector.add(item, self.findings())
        if call.when == "teardown":
            self.collector.counts["tests"] += 1
            self.collector.counts["threaded"] += detector.threads_started > self.threads_before
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self.between_tests()
        self.collector.report.notes += detector.notes()
