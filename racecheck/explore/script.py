"""`racecheck run --explore`."""

from __future__ import annotations

import os
import shlex
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout

from racecheck.explore.api import run_search, show_progress
from racecheck.explore.options import Options
from racecheck.explore.search import Search
from racecheck.findings.model import Exploration, Finding
from racecheck.shadow import _core


def explore_script(run_script: Callable[[], None], options: Namespace) -> tuple[list[Finding], Exploration]:
    """Only the first schedule's output is shown."""
    settings = Options(
        options.strategy or "auto", options.schedules, options.seconds, options.seed, options.replay
    )

    def run_to_exit() -> None:
        try:
            run_script()
        except SystemExit as exit:
            if exit.code:
                raise

    with open(os.devnull, "w") as nowhere:

        def body() -> None:
            if search.control.schedules == 1:
                run_to_exit()
            else:
                with redirect_stdout(nowhere), redirect_stderr(nowhere):
                    run_to_exit()

        search = Search(
            body,
            settings,
            races=_core.detecting(),
            replay_command=lambda token: _replay_command(options, token),
            progress=show_progress,
        )
        result = run_search(search, run_to_exit)
    return result.findings, result.exploration()


def _replay_command(options: Namespace, token: str) -> str:
    words = ["racecheck", "run", f"--replay={token}"]
    words += [f"--include={name}" for name in options.include]
    words += [f"--exclude={name}" for name in options.exclude]
    words += ["-m", options.module] if options.module else []
    needs_separator = any(word.startswith("-") and word != "-" for word in options.program)
    return shlex.join([*words, *["--"] * needs_separator, *options.program])
