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

from racecheck import watch
from refsched import Plugin, Status, make_node, make_pod
from refsched.incidents import Incident, Signature, Symptom, Version

# What was reported: role, thread, phase and frames of each stack.
MESSAGE = {message!a}
STACKS = [
{stacks}]


# If the fault is in the scheduler itself, give Version(parts=Parts(...)) a subclass of that part instead.
@watch
class Faulty(Plugin):
    """Fill in: the state that the Go code shares, and how each phase uses it."""
{methods}

class Fixed(Faulty):
    """Fill in: the repair."""


def scenario(version):
    raise NotImplementedError("Fill in the plugin and the cluster, and delete this line")
    cluster = [make_node("a"), make_node("b"), make_pod("first"), make_pod("second")]
    with version.scheduler(cluster) as scheduler:
        scheduler.wait_until_idle()
        assert all(scheduler.placements().values()), "a pod was not scheduled"


INCIDENT = Incident(
    name={name!a},
    title={title!a},
    references=(),  # Fill in, as "owner/repo#N".
    description=__doc__,
    faulty=(Version(plugins=(Faulty,)),),
    fixed=Version(plugins=(Fixed,)),
    scenario=scenario,
    symptom=Symptom(
        seen_as=MESSAGE or {title!a},
        {shows},
        go_frames=tuple(STACKS[0][3]),
    ),
    signatures=(
        Signature(
            kinds={kinds!a},
            at={at!a},
            against={against!a},
        ),
    ),
)
'''
METHOD = """
    def {}(self, {}):
        return {}
"""
ON_A_NODE = "state, pod, node_name"
# By phase: the method, its parameters, and an answer that changes nothing.
METHODS = {
    "PreEnqueue": ("pre_enqueue", "pod", "Status()"),
    "PreFilter": ("pre_filter", "state, pod, nodes", "Status()"),
    "Filter": ("filter", "state, pod, node_info", "Status()"),
    "PostFilter": ("post_filter", "state, pod, statuses", "Status.unschedulable()"),
    "PreScore": ("pre_score", "state, pod, nodes", "Status()"),
    "Score": ("score", "state, pod, node_info", "0"),
    "NormalizeScore": ("normalize_score", "state, pod, scores", "Status()"),
    "AddPod": ("add_pod", "state, pod, other, node_info", "Status()"),
    "RemovePod": ("remove_pod", "state, pod, other, node_info", "Status()"),
    "Reserve": ("reserve", ON_A_NODE, "Status()"),
    "Unreserve": ("unreserve", ON_A_NODE, "None"),
    "Permit": ("permit", ON_A_NODE, "Status()"),
    "PreBind": ("pre_bind", ON_A_NODE, "Status()"),
    "Bind": ("bind", ON_A_NODE, "Status.skip()"),
    "PostBind": ("post_bind", ON_A_NODE, "None"),
}
# The framework calls each of these only on a plugin that has the other too.
NEEDS = {
    "Reserve": "Unreserve",
    "Unreserve": "Reserve",
    "NormalizeScore": "Score",
    "AddPod": "PreFilter",
    "RemovePod": "PreFilter",
}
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
    phases = [locate(stack).phase or "" for stack in stacks]
    return TEMPLATE.format(
        methods=_methods(phases),
        shows=_shows(report, phases),
        message=report.message,
        stacks="".join(rows),
        name="-".join(re.findall(r"[a-z0-9]+", f"{first.symbol.name} {report.kind}".lower())),
        title=f"{report.kind} in {first.symbol.name}",
        kinds=(report.kind,),
        at=(_pattern(first),),
        against=tuple(map(_pattern, others)) if report.kind == "data-race" else (),
    )


def _methods(phases: list[str]) -> str:
    wanted = ({*phases, *map(NEEDS.get, phases)} & METHODS.keys()) or {"Filter"}
    return "".join(METHOD.format(*method) for phase, method in METHODS.items() if phase in wanted)


def _shows(report: Report, phases: list[str]) -> str:
    """The field of the symptom that says what counts."""
    if report.kind in ("data-race", "concurrent-map"):
        sides = [f"Faulty.{METHODS[phase][0]}" if phase in METHODS else "*" for phase in [*phases, ""][:2]]
        return f"race={tuple(sides)!a}"
    if report.kind == "deadlock":
        return 'failure="No thread can go on"'
    return 'failure="Fill in: a pattern for the message of the Python exception"'


def _pattern(frame: Frame) -> str:
    folders = [folder for folder in frame.symbol.package.split("/")[-2:] if "." not in folder]
    return f"{'/'.join(folders) or '*'}.{glob.escape(frame.symbol.name)}"
