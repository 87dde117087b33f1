"""Runs CPython's own tests plainly, then instrumented with every hook at work, and compares outcomes.

    python tests/conformance/cpython.py [--observe] [--work DIR] [test_MODULE ...]

The Python that runs this needs its `test` package. The exit status is 1 if an outcome differs.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

GROUPS = {
    "grammar": "grammar augassign named_expressions fstring string_literals unpack unpack_ex call extcall "
    "bool compare richcmp binop contains index slice with decorators positional_only_arg keywordonlyarg",
    "scopes": "scope global listcomps setcomps dictcomps genexps type_params type_aliases type_annotations",
    "classes": "class descr descrtut property super metaclass subclassinit funcattrs dataclasses enum",
    "generators": "generators yield_from coroutines asyncgen iter iterlen enumerate",
    "matching": "patma",
    "errors": "exceptions raise except_star exception_variations traceback",
    "frames": "frame sys_settrace sys_setprofile gc finalization",
    "containers": "list dict dictviews set deque defaultdict ordered_dict array bytes sort collections "
    "userdict userlist weakref weakset heapq bisect copy operator",
    "threads": "thread threading threading_local queue concurrent_futures",
}
MODULES = [f"test_{name}" for names in GROUPS.values() for name in names.split()]
HANG_SECONDS = 900


@contextlib.contextmanager
def hooks_at_work(name, observe):
    from racecheck.detect.detector import detector
    from racecheck.instrument.selection import Selection
    from racecheck.instrument.session import instrumenter
    from racecheck.shadow import _core

    instrumenter.select(Selection(Path.cwd(), ["test"], [__name__]))
    detector.start()
    bystander = _core.Thread("a thread that never ends, so that a race is always possible")
    if observe:
        _core.observe("".format)  # takes any arguments and, being C, shows in no trace
    yield
    assert _core.gate.on and not bystander.ended
    assert f"test.{name}" in instrumenter.instrumented, instrumenter.failed
    detector.findings()  # raises if the core has had a fault


def cases_of(suite):
    for each in suite:
        yield from cases_of(each) if isinstance(each, unittest.TestSuite) else [each]


def run_tests(name):
    from test import support

    support.use_resources = []  # no network, and no tests that take minutes
    support.verbose = 0
    suite = unittest.defaultTestLoader.loadTestsFromName(f"test.{name}")
    outcomes = {case.id(): "passed" for case in cases_of(suite)}
    result = unittest.TextTestRunner(verbosity=2).run(suite)
    for outcome, cases in (("skipped", result.skipped), ("failed", result.failures + result.errors)):
        outcomes |= {getattr(case, "test_case", case).id(): outcome for case, _ in cases}
    return outcomes


def run_module(name, mode, output):
    with contextlib.nullcontext() if mode == "plain" else hooks_at_work(name, mode == "observed"):
        outcomes = run_tests(name)
    Path(output).write_text(json.dumps(outcomes))


def outcomes_of(name, mode, work):
    """Empty if the interpreter crashed. A plain run is made only once."""
    output = work / f"{name}.{mode}.json"
    if mode != "plain" or not output.exists():
        output.unlink(missing_ok=True)
        command = [sys.executable, "-X", "faulthandler", "-P", __file__, "--child", mode, output, name]
        environment = os.environ | {"PYTHONPYCACHEPREFIX": str(work / "cache"), "PYTHONDONTWRITEBYTECODE": ""}
        with open(output.with_suffix(".log"), "w") as log, tempfile.TemporaryDirectory() as folder:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            subprocess.run(command, cwd=folder, env=environment, timeout=HANG_SECONDS, **streams)
    return json.loads(output.read_text()) if output.exists() else {}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("modules", nargs="*", metavar="test_MODULE")
    parser.add_argument("--observe", action="store_true", help="also set an observer, as a search does")
    parser.add_argument("--work", default=Path(tempfile.gettempdir(), "racecheck-cpython"), type=Path)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it; tests need it.
    if options.child:
        return run_module(*options.modules, *options.child)
    if not importlib.util.find_spec("test") or not importlib.util.find_spec("test.test_grammar"):
        parser.error("this Python was installed without its `test` package")
    work = options.work.resolve() / sys.version.split()[0]
    work.mkdir(parents=True, exist_ok=True)
    same = different = 0
    for name in options.modules or MODULES:
        if not importlib.util.find_spec(f"test.{name}"):
            print(f"this Python has no {name}")
            continue
        plain = outcomes_of(name, "plain", work)
        hooked = outcomes_of(name, "observed" if options.observe else "recorded", work)
        differing = [test for test in {**plain, **hooked} if plain.get(test) != hooked.get(test)]
        if not (plain and hooked):
            differing = [f"{name} did not finish"]
        same += sum(hooked.get(test) == outcome == "passed" for test, outcome in plain.items())
        different += len(differing)
        for test in differing:
            print(f"differs: {test}", flush=True)
    print(f"{same} pass both ways, {different} differ; logs in {work}")
    return 1 if different else 0


if __name__ == "__main__":
    sys.exit(main())
