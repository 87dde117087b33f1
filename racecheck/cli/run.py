"""Run a script or a module, and report its races or search it for a failing schedule."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import runpy
import shutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from racecheck.errors import UsageError
from racecheck.findings.model import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "program",
        nargs="*",
        metavar="SCRIPT [ARG]",
        help="`-` is standard input; put options for it after `--`",
    )
    parser.add_argument("-m", dest="module", metavar="MODULE", help="run a module, as `python -m` does")
    parser.add_argument("--strict", action="store_true", help="treat warnings as errors")
    parser.add_argument(
        "--include", action="append", default=[], metavar="NAME", help="also instrument this package"
    )
    parser.add_argument(
        "--exclude", action="append", default=[], metavar="NAME", help="do not instrument this package"
    )
    parser.add_argument(
        "--report", action="append", default=[], type=Path, metavar="FILE", help="write a report"
    )
    search = parser.add_argument_group("searching")
    search.add_argument("--explore", action="store_true", help="search for a failing schedule")
    search.add_argument("--strategy", default="auto", choices=("auto", "dpor", "pct", "pos", "random"))
    search.add_argument("--schedules", type=int, metavar="N", help="search at most this many schedules")
    search.add_argument("--seconds", type=float, metavar="S", help="search for at most this long")
    search.add_argument("--seed", type=int, metavar="N", help="the seed of the search")
    search.add_argument("--replay", metavar="TOKEN", help="run the one schedule that a failure printed")


def _module_runner(name: str, arguments: list[str]) -> Callable[[], None]:
    from racecheck.instrument.session import instrumenter

    sys.path.insert(0, os.getcwd())
    sys.argv = [name, *arguments]
    package = name.partition(".")[0]
    if not package or importlib.util.find_spec(package) is None:
        raise UsageError(f"there is no module named {name!r}")
    instrumenter.include(package)

    def run_module() -> None:
        runpy.run_module(name, run_name="__main__", alter_sys=True)

    return run_module


def _script_runner(path: Path, arguments: list[str]) -> Callable[[], None]:
    from racecheck.instrument.session import instrumenter

    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the script {path}: {error.strerror}") from None
    sys.argv = [str(path), *arguments]
    path = path.resolve()
    sys.path.insert(0, str(path.parent))
    instrumenter.selection.files.add(str(path))
    instrumented = instrumenter.load("__main__", str(path))

    def run_script() -> None:
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__ = str(path)
        exec(instrumented or compile(source, path, "exec", dont_inherit=True), vars(main))

    return run_script


def _runner(options: argparse.Namespace, cleanup: contextlib.ExitStack) -> Callable[[], None]:
    if options.module is not None:
        return _module_runner(options.module, options.program)
    if not options.program:
        raise UsageError("name what to run: racecheck run SCRIPT, or racecheck run -m MODULE")
    path = Path(options.program[0])
    if options.program[0] == "-":
        path = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "stdin.py")
        path.write_bytes(sys.stdin.buffer.read())
    return _script_runner(path, options.program[1:])


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _run_once(run_program: Callable[[], None]) -> str | None:
    """How the program failed, if it did. Like the interpreter, this then waits for its threads."""
    try:
        run_program()
    except SystemExit as ending:
        if ending.code is not None and not isinstance(ending.code, int):
            print(ending.code, file=sys.stderr)
        return (
            f"the program exited with status {ending.code if isinstance(ending.code, int) else 1}"
            if ending.code
            else None
        )
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return f"the program ended early with {type(error).__name__}"
    finally:
        vars(threading)["_shutdown"]()
    return None


def run(options: argparse.Namespace) -> int:
    from racecheck.detect.detector import detector
    from racecheck.instrument.selection import Selection
    from racecheck.instrument.session import instrumenter
    from racecheck.report import files, terminal

    paths = [path.absolute() for path in options.report]
    for path in paths:
        files.check_writable(path)
    instrumenter.select(Selection(Path.cwd(), options.include, options.exclude))
    report, failure = Report(), None
    with contextlib.ExitStack() as cleanup:
        run_program = _runner(options, cleanup)
        if options.json:
            cleanup.enter_context(_output_to_stderr())
        if options.explore or options.replay is not None:
            from racecheck.explore.script import explore_script

            report.findings, exploration = explore_script(run_program, options)
            report.explorations.append(exploration)
        else:
            detector.start()
            cleanup.callback(detector.stop)
            failure = _run_once(run_program)
            report.findings = detector.findings()
            detector.checkpoint()
            report.notes += [
                f"the program started {terminal.counted(detector.threads_started, 'thread')}",
                *detector.notes(),
            ]
    if options.strict:
        report.findings = [replace(each, severity="error") for each in report.findings]
    instrumenter.account_for_other_loaders()
    report.instrumented, report.not_instrumented = sorted(instrumenter.instrumented), instrumenter.failed
    report.notes += [
        f"WARNING: --include={each} matched no module that was imported"
        for each in instrumenter.selection.unmatched()
    ]
    report.notes += [failure] if failure else []
    for path in paths:
        files.write_report(report, path)
    if options.json:
        print(files.render_json(report), end="")
    else:
        print(terminal.render_report(report, shutil.get_terminal_size().columns), file=sys.stderr)
    return 1 if report.errors or failure else 0
