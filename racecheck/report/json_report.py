"""The JSON report. Every key is named here, because each is kept in every later release."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

import racecheck
from racecheck.findings.model import Access, Finding, Report
from racecheck.report.paths import relative_to

VERSION = 1

FRAME = ("file", "line", "function")
ACCESS = ("op", "thread", *FRAME, "source", "locks")
STEP = ("thread", "action", *FRAME, "source", "switch")
FINDING = ("kind", "severity", "test", "origin", "location", "message", "cure", "replay")
EXPLORATION = ("test", "strategy", "schedules", "exhaustive", "seconds", "notes")


def _pick(source: object, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: getattr(source, key) for key in keys}


def _access(access: Access) -> dict[str, Any]:
    return _pick(access, ACCESS) | {
        "stack": [_pick(frame, FRAME) for frame in access.stack],
        "thread_started": [_pick(frame, FRAME) for frame in access.thread_started],
    }


def _finding(finding: Finding, report: Report) -> dict[str, Any]:
    finding = finding.with_paths(partial(relative_to, report.root))
    return _pick(finding, FINDING) | {
        "accesses": [_access(access) for access in finding.accesses],
        "schedule": [_pick(step, STEP) for step in finding.schedule],
    }


def render_json(report: Report) -> str:
    document = {
        "version": VERSION,
        "racecheck": racecheck.__version__,
        "root": str(report.root),
        "findings": [_finding(each, report) for each in report.findings],
        "accepted": [_finding(each, report) | {"accepted_by": each.accepted_by} for each in report.accepted],
        "explorations": [_pick(each, EXPLORATION) for each in report.explorations],
        "instrumented": report.instrumented,
        "not_instrumented": report.not_instrumented,
        "notes": report.notes,
    }
    return json.dumps(document, indent=2) + "\n"
