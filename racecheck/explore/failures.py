"""Describes a schedule that raised, blocked or spun."""

from __future__ import annotations

import os
from sys import _getframe
from traceback import walk_tb
from typing import TYPE_CHECKING

from racecheck.explore.stacks import describe_stack, library_call, outwards
from racecheck.explore.tasks import Failure, Task
from racecheck.findings.model import Access, Kind
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explore.runtime import Runtime

keep_builtins(globals())

_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def raised(runtime: Runtime, task: Task, error: BaseException) -> Failure:
    access = describe_stack("raise", task.name, [*walk_tb(error.__traceback__)][::-1])
    try:
        text = str(error).strip().partition("\n")[0]
    except Exception:
        text = ""
    message = f"{task.name} raised {type(error).__name__}" + (f": {text}" if text else "")
    # A guard such as join(timeout=5) turns a deadlock into an assertion: say what is behind it.
    stuck = [other for other in runtime.live if other.wait and not other.wait.ready(other.wait.target)]
    waits = [_waiting(runtime, other) for other in stuck if other is not task] if runtime.idle_jumps else []
    if waits:
        message += "\nBy then " + "; ".join(sentence for sentence, _ in waits)
    signature = (type(error).__name__, access.file, access.line)
    accesses = (access, *(access for _, access in waits))
    return Failure("failing-schedule", _where(access), message, signature, accesses, error)


def stuck(runtime: Runtime, kind: Kind) -> Failure:
    tasks = [task for task in runtime.live if task.wait and task.wait.verb != "drain"]
    waits = [_waiting(runtime, task) for task in tasks]
    opening = (
        "No thread can go on" if kind == "deadlock" else "Threads keep running, but the test gets no further"
    )
    message = f"{opening}: " + "; ".join(sentence for sentence, _ in waits)
    accesses = tuple(access for _, access in waits)
    culprit = min(
        accesses, key=lambda each: (os.path.dirname(each.file) == _STANDARD_LIBRARY, each.op == "join")
    )
    return Failure(kind, _where(culprit), message, (kind,), accesses)


def _where(access: Access) -> str:
    return f"{os.path.basename(access.file)}:{access.line}"


def _waiting(runtime: Runtime, task: Task) -> tuple[str, Access]:
    assert task.wait
    frame = task.frame(_getframe())
    verb, target = task.wait.verb, task.wait.target
    access = describe_stack(verb, task.name, [(each, each.f_lineno) for each in outwards(frame)])
    call = library_call(frame)
    holder = runtime.holders.get(id(target), (None, None))[1]
    if verb == "join":
        doing = f"waits for {target.name} to end"
    elif verb == "spin":
        doing = "spins on a value that no thread changes"
    elif verb == "loop":
        doing = "goes round one loop without end"
    elif verb == "sleep":
        doing = "sleeps"
    elif call and (holder is None or holder is task):
        doing = f"waits in {call}()"
    elif verb != "acquire":
        doing = "waits for an item of an empty queue"
    elif holder is task:
        doing = "waits for a lock that it holds itself"
    elif holder:
        doing = f"waits for a lock that {holder.name} " + ("left locked" if holder.done else "holds")
    else:
        doing = "waits for a lock that was taken before the test"
    return f"{task.name} {doing}, at {_where(access)}", access
