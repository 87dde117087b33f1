"""The process in which solvers and the user's code run. It answers `verification` in lines of JSON."""

from __future__ import annotations

import json
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from types import ModuleType

from racecheck.errors import UsageError
from racecheck.solve.contracts import find_contracts
from racecheck.solve.modules import load
from racecheck.solve.theorems import Theorem, as_property
from racecheck.solve.verdicts import Property, Verdict, describe_error

IMPORT_SECONDS = 120

Send = Callable[[str, object], None]


def _properties(module: ModuleType) -> Iterator[Property]:
    yield from find_contracts(module)
    for name, value in list(vars(module).items()):
        if type(value) is Theorem:
            yield as_property(name, value)


def _collect(targets: Sequence[str], send: Send) -> dict[str, list[Property]]:
    """By module."""
    found: dict[str, list[Property]] = {}
    for target in targets:
        send("importing", target)
        signal.alarm(IMPORT_SECONDS)
        is_accounted_for = False
        for module in load(target):
            try:
                if isinstance(module, UsageError):
                    raise module
                found[module.__name__] = list(_properties(module))
                is_accounted_for |= bool(found[module.__name__])
            except Exception as error:
                is_accounted_for = True
                unreadable = f"the contracts of {target} cannot be read: {describe_error(error)}"
                send("problem", f"{error if error is module else unreadable}; nothing in it was checked")
        if not is_accounted_for:
            send(
                "problem",
                f"{target} has no contracts, so nothing in it was checked; "
                "state one in a function's docstring, as in `post: __return__ >= 0`",
            )
    signal.alarm(0)
    send("importing", None)
    return found


def _matches(name: str, pattern: str) -> bool:
    return any(fnmatchcase(each, pattern) for each in (name, name.partition("#")[0]))


def _cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def serve(send: Send, targets: Sequence[str], only: Sequence[str], seconds: float) -> None:
    found = [(module, each) for module, properties in _collect(targets, send).items() for each in properties]
    for pattern in only:
        if found and not any(_matches(each.name, pattern) for _, each in found):
            names = ", ".join(each.name for _, each in found)
            send("problem", f"--only {pattern!r} matches no property; there are: {names}")
    for module, each in found:
        if only and not any(_matches(each.name, pattern) for pattern in only):
            continue
        start = _cpu_seconds()
        outcome = each.check(seconds)
        verdict = Verdict(
            property=each.name,
            module=module,
            engine=each.engine,
            statement=each.statement,
            bounds=each.bounds,
            seconds=round(_cpu_seconds() - start, 2),
            **outcome._asdict(),
        )
        send("verdict", asdict(verdict))
        if each.is_malformed:
            send("problem", f"{module}.{each.name} was {outcome.detail}")


def main() -> None:
    # What a module prints as it is imported must not mix with the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Only now, so that a user's `queue.py` cannot stand in for a module that the solvers import.
    sys.path.insert(0, os.getcwd())
    request = json.loads(sys.argv.pop())

    def send(kind: str, value: object) -> None:
        sys.stdout.flush()
        print(json.dumps([kind, value]), file=answers, flush=True)

    serve(send, **request)
    send("finished", None)
    os._exit(0)  # a module may have left a thread running


if __name__ == "__main__":
    main()
