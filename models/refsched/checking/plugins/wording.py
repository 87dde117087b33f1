"""Retells what a search found as a rule that a phase of the plugin broke."""

from __future__ import annotations

import linecache
import os
from collections.abc import Mapping
from dataclasses import replace
from types import FrameType

from racecheck.commands import Finding
from refsched.checking.plugins.probe import Probe
from refsched.checking.plugins.rules import BESIDE_THE_CYCLE, CURES, Broken

STEPS_SHOWN = 16


def label(frame: FrameType | None) -> str:
    """The phase that a step is in."""
    while frame and frame.f_code is not Probe.call.__code__:
        frame = frame.f_back
    return str(frame.f_locals["phase"]) if frame else ""


def phases_in(finding: Finding, phases: Mapping[tuple[str, str], str]) -> list[str]:
    """The phase of each access, or nothing for one outside the plugin. `phases` is by file and function."""
    stacks = (
        [phases.get((each.file, each.function)) for each in access.stack] for access in finding.accesses
    )
    return [next(filter(None, reversed(stack)), "") for stack in stacks]


def retold(
    finding: Finding, broken: Broken | None, name: str, phases: Mapping[tuple[str, str], str]
) -> Finding:
    involved = phases_in(finding, phases)
    if finding.kind == "failing-schedule" and broken:
        file, line, function = broken.place
        source = linecache.getline(file, line).strip()
        access = replace(
            finding.accesses[0],
            op=broken.phase,
            file=file,
            line=line,
            function=function,
            source=source,
            stack=(),
            thread_started=(),
        )
        finding = replace(
            finding, location=f"{name}.{broken.phase}", accesses=(access,), message=broken.detail
        )
        phase, rule = broken.phase, broken.rule
    elif finding.kind == "failing-schedule":
        phase, rule = next(filter(None, involved), "The scheduler"), "no-exception"
    elif finding.kind in ("deadlock", "livelock"):
        stuck = tuple(each for each, phase in zip(finding.accesses, involved, strict=True) if phase)
        waits = finding.message.partition(": ")[2].split("; ")
        told = [each for each in waits if any(each.startswith(f"{access.thread} ") for access in stuck)]
        finding = replace(finding, accesses=stuck or finding.accesses, message="; ".join(told or waits))
        phase, rule = " beside ".join(filter(None, involved)) or "The scheduler", "no-deadlock"
    else:
        sides = sorted(involved[:2], key=lambda each: not each)
        phase = " beside ".join(each or "the scheduler" for each in sides)
        is_snapshot = finding.location.startswith(("Snapshot", "NodeInfo"))
        rule = "no-race"
        if is_snapshot:
            rule = "no-snapshot-outside-cycle" if BESIDE_THE_CYCLE & {*sides} else "read-only"
    files = {file for file, _ in phases}
    steps = [
        replace(each, switch="", source=linecache.getline(each.file, each.line).strip())
        for each in finding.schedule
        if each.file in files
    ]
    ours = os.path.dirname(__file__)
    accesses = tuple(
        replace(each, stack=tuple(frame for frame in each.stack if os.path.dirname(frame.file) != ours))
        for each in finding.accesses
    )
    threads = {each.thread for each in finding.accesses}
    if len(threads) > 1:
        steps = [each for each in steps if each.thread in threads]
    return replace(
        finding,
        message=f"{phase} breaks the rule {rule}: {finding.message}",
        accesses=accesses,
        cure=f"{CURES[rule]} {finding.cure}",
        schedule=tuple(steps[-STEPS_SHOWN:]) if len({each.thread for each in steps}) > 1 else (),
    )
