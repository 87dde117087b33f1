"""Writes the start of an incident file for a report that matches none.

Pasted text enters the file only through `ascii`, as a string literal: never in a comment or a docstring.
"""

from __future__ import annotations

import glob
import re

from refsched.triage.places import locate
from refsched.triage.report import Frame, Report

TEMPLATE = '''\
"""Fill in: the shared state, the order of steps that goes wrong, the symptom and the fix."""

from refsched.incidents import Incident, Signature

# What was reported: role, thread, phase and frames of each stack.
MESSAGE = {message!a}
STACKS = [
{stacks}]

INCIDENT = Incident(
    name={name!a},
    title={title!a},
    references=(),  # Fill in, as "owner/repo#N".
    description=__doc__,
    signatures=(
        Signature(
            kinds={kinds!a},
            at={at!a},
            against={against!a},
        ),
    ),
)
'''
MAX_STACKS, MAX_FRAMES = 4, 8


def write_skeleton(report: Report) -> str:
    """Python source. The report needs a stack with a site."""
    stacks = [stack for stack in report.suspects if stack.site][:MAX_STACKS]
    first, *others = (site for stack in stacks if (site := stack.site))
    rows = []
    for stack in stacks:
        place = locate(stack)
        rows.append(f"    ({stack.role!a}, {place.thread and str(place.thread)!a}, {place.phase!a}, [\n")
        rows += [f"        {frame.function!a},\n" for frame in stack.program_frames[:MAX_FRAMES]]
        rows.append("    ]),\n")
    return TEMPLATE.format(
        message=report.message,
        stacks="".join(rows),
        name="-".join(re.findall(r"[a-z0-9]+", f"{first.symbol.name} {report.kind}".lower())),
        title=f"{report.kind} in {first.symbol.name}",
        kinds=(report.kind,),
        at=(_pattern(first),),
        against=tuple(map(_pattern, others)) if report.kind == "data-race" else (),
    )


def _pattern(frame: Frame) -> str:
    folders = [folder for folder in frame.symbol.package.split("/")[-2:] if "." not in folder]
    return f"{'/'.join(folders) or '*'}.{glob.escape(frame.symbol.name)}"
