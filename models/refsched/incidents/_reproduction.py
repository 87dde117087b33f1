"""Searches an incident's scenario for the schedule that shows its symptom."""

from __future__ import annotations

import inspect
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from types import ModuleType

from racecheck import UsageError, commands
from racecheck.commands import Exploration, Finding
from refsched.incidents._beside import GoStack, beside
from refsched.incidents._record import Incident, Symptom, Version
from refsched.incidents._story import label, retell

SECONDS_TO_FIND, SECONDS_FOR_A_FIX = 30.0, 8.0
_RAISED = re.compile(r"^MainThread raised (AssertionError: )?")


@dataclass(frozen=True)
class Reproduction:
    """`findings` has the failure, if there was one; `reproduced` says whether it is the symptom."""

    reproduced: bool
    findings: list[Finding]
    exploration: Exploration
    notes: list[str]


def reproduce(
    incident: Incident,
    *,
    fixed: bool = False,
    version: str | None = None,
    schedules: int | None = None,
    seconds: float | None = None,
    seed: int | None = None,
    replay: str | None = None,
) -> Reproduction:
    """Runs the first faulty version, the one named, or the fixed one, under many schedules.

    A faulty version is searched for its symptom. The fixed one fails on any error, races included.
    """
    return run(incident, choose(incident, version, fixed), (), schedules, seconds, seed, replay)


def choose(incident: Incident, name: str | None, fixed: bool) -> Version:
    if not isinstance(incident, Incident):
        raise UsageError(f"{incident!r} is not an Incident; get one from find_incident or load_incident")
    if missing := [each for each in ("faulty", "scenario", "symptom") if not getattr(incident, each)]:
        raise UsageError(f"incident {incident.name} cannot be run: give it {' and '.join(missing)}")
    if fixed and name is not None:
        raise UsageError("a version names a faulty one, so it does not go with the fixed one")
    versions = [each for each in incident.faulty if name in (None, each.name)]
    if not versions:
        known = ", ".join(each.name for each in incident.faulty if each.name) or "it has only one"
        raise UsageError(f"{incident.name} has no faulty version {name!r} ({known})")
    return incident.fixed if fixed else versions[0]


def run(
    incident: Incident,
    version: Version,
    reported: Sequence[GoStack],
    schedules: int | None,
    seconds: float | None,
    seed: int | None,
    replay: str | None,
) -> Reproduction:
    """`reported` takes the place of the symptom's published frames."""
    if not __debug__:
        raise UsageError("scenarios check with `assert`, which python -O removes; run without -O")
    symptom, is_fixed = version.symptom or incident.symptom, version is incident.fixed
    assert symptom and incident.scenario
    home = _home(incident)
    own_file = home.__file__ or ""
    flags = ["--fixed"] if is_fixed else [] if version is incident.faulty[0] else ["--version", version.name]
    target = incident.name if home.__name__.startswith("refsched.") else own_file

    def is_wanted(race: Finding) -> bool:
        return _is_race(symptom, race) or (is_fixed and race.severity == "error")

    findings, exploration = commands.search(
        partial(incident.scenario, version),
        subject=" ".join([incident.name, *flags]),
        replay_command=lambda token: shlex.join(
            ["racecheck", "reproduce", target, *flags, "--replay", token]
        ),
        focus=_focus(home),
        races=is_wanted if is_fixed or symptom.race else None,
        label=label,
        schedules=schedules,
        seconds=(SECONDS_FOR_A_FIX if is_fixed else SECONDS_TO_FIND)
        if seconds is schedules is None
        else seconds,
        seed=seed,
        replay=replay,
    )
    if not findings:
        return Reproduction(False, [], exploration, _notes_on_a_pass(incident, version, symptom))
    finding = findings[0]
    if "raised NotImplementedError" in finding.message and finding.accesses[0].file == own_file:
        raise UsageError(f"{own_file}:{finding.accesses[0].line} is still to be filled in")
    is_race = finding.kind not in ("failing-schedule", "deadlock", "livelock")
    reproduced = _is_race(symptom, finding) if is_race else _is_failure(symptom, finding)
    finding = retell(finding, own_file, is_race)
    lines = [f"{_title(incident, version)}: {incident.title}", _RAISED.sub("", finding.message)]
    if reproduced:
        published = [GoStack("", symptom.go_frames)] if symptom.go_frames else []
        lines += [f"Reported as: {symptom.seen_as}", *beside(reported or published, finding)]
    else:
        lines.append(f"This is not the incident's symptom, which is: {symptom.seen_as}")
    finding = replace(finding, message="\n".join(lines), test=exploration.test)
    others = [each.name for each in incident.faulty if each is not version and each.name and not is_fixed]
    notes = [f"--version {name} has this fault too, in another form" for name in others]
    return Reproduction(reproduced, [finding], exploration, notes)


def _title(incident: Incident, version: Version) -> str:
    details = [each for each in (version.name, "fixed" * (version is incident.fixed)) if each]
    return incident.name + (f" ({', '.join(details)})" if details else "")


def _notes_on_a_pass(incident: Incident, version: Version, symptom: Symptom) -> list[str]:
    title = _title(incident, version)
    if version is incident.fixed:
        return [f"{title}: no schedule that was run has the symptom, another failure or a harmful race"]
    unchecked = "no other race was looked for" if symptom.race else "races were not looked for"
    return [f"WARNING: {title} was not reproduced, and {unchecked}; try more --seconds or another --seed"]


def _is_failure(symptom: Symptom, finding: Finding) -> bool:
    return bool(symptom.failure and re.search(symptom.failure, finding.message))


def _is_race(symptom: Symptom, finding: Finding) -> bool:
    def fits(patterns: Sequence[str]) -> bool:
        return all(
            any(fnmatchcase(frame.function, pattern) for frame in access.stack)
            for access, pattern in zip(finding.accesses, patterns, strict=False)
        )

    return bool(symptom.race) and (fits(symptom.race) or fits(symptom.race[::-1]))


def _home(incident: Incident) -> ModuleType:
    scenario = incident.scenario
    while isinstance(scenario, partial):
        scenario = scenario.func
    home = sys.modules.get(getattr(scenario, "__module__", ""))
    if not getattr(home, "__file__", None):
        raise UsageError(f"the scenario of {incident.name} must be a function of a module that has a file")
    assert home
    return home


def _focus(home: ModuleType) -> set[str]:
    """Its file and the methods that it overrides, so that a fix is searched as hard as the fault."""
    focus = {home.__file__ or ""}
    for each in vars(home).values():
        if isinstance(each, type) and each.__module__ == home.__name__:
            own = [name for name, member in vars(each).items() if inspect.isfunction(member)]
            focus.update(f"{base.__qualname__}.{name}" for base in each.__mro__ for name in own)
    return focus
