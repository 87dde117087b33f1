"""Matches reports with the signatures of known incidents."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from refsched.incidents import Incident, Signature, all_incidents
from refsched.triage.places import is_from_scheduler
from refsched.triage.report import Frame, Report, Stack


@dataclass(frozen=True, slots=True)
class Match:
    """`frames` are the report's frames that fit. Without `same_fault`, only the code is the incident's."""

    incident: Incident
    report: Report
    frames: tuple[Frame, ...]
    same_fault: bool


def best_matches(reports: Iterable[Report], incidents: Iterable[Incident] | None = None) -> list[Match]:
    """The best match of each incident that fits some report, best first. The default is every incident."""
    candidates = all_incidents() if incidents is None else tuple(incidents)
    best: dict[str, Match] = {}
    for report in filter(is_from_scheduler, reports):
        for match in _matches(report, candidates):
            name = match.incident.name
            if name not in best or _strength(match) > _strength(best[name]):
                best[name] = match
    return sorted(best.values(), key=_strength, reverse=True)


def _strength(match: Match) -> tuple[bool, int]:
    return match.same_fault, len(match.frames)


def _matches(report: Report, incidents: Iterable[Incident]) -> Iterator[Match]:
    sites = [(stack, site) for stack in report.suspects if (site := stack.site)]
    for incident in incidents:
        for signature in incident.signatures:
            if report.kind not in signature.kinds:
                continue
            if report.message and not re.search(signature.message, report.message):
                continue
            for stack, site in sites:
                if site.symbol.matches(signature.at) and (
                    frames := _evidence(signature, report, stack, site)
                ):
                    yield Match(incident, report, frames, signature.same_fault)


def _evidence(signature: Signature, report: Report, stack: Stack, site: Frame) -> tuple[Frame, ...]:
    """The frames that bear the signature out; none if the report contradicts it."""
    caller = _first(signature.under, [stack])
    if (signature.under and not caller) or signature.role not in (None, stack.role):
        return ()
    if not signature.against:
        return (site, *caller)
    others = [other for other in report.stacks if other is not stack and other.top]
    rival = _first(signature.against, others)
    # Only a race report catches the other side in the act. By the time of a dump it has moved on.
    if report.kind == "data-race" and others and not rival:
        return ()
    return (site, *caller, *rival)


def _first(patterns: tuple[str, ...], stacks: Iterable[Stack]) -> tuple[Frame, ...]:
    frames = (frame for stack in stacks for frame in stack.program_frames)
    return next(((frame,) for frame in frames if frame.symbol.matches(patterns)), ())
