"""Checks the properties of modules, in a subprocess: this one imports neither them nor a solver."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from collections.abc import Generator, Sequence
from contextlib import suppress

from racecheck.errors import InternalError, UsageError
from racecheck.solve.verdicts import Verdict

DEFAULT_SECONDS = 30.0


def verify(
    targets: Sequence[str], *, only: Sequence[str] = (), seconds: float = DEFAULT_SECONDS
) -> Generator[Verdict | UsageError]:
    """Yields each verdict as it is reached, and an error for each thing that could not be checked."""
    request = json.dumps({"targets": list(targets), "only": list(only), "seconds": seconds})
    # A fixed hash seed, so that the same code gets the same counterexample.
    environment = {"PYTHONHASHSEED": "0", **os.environ}
    environment["PYTHONWARNINGS"] = ",".join(
        filter(None, [os.environ.get("PYTHONWARNINGS"), "ignore:The global interpreter lock:RuntimeWarning"])
    )
    importing = None
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "racecheck.solve.worker", request],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        env=environment,
        process_group=0,
    ) as worker:
        assert worker.stdout
        try:
            for line in worker.stdout:
                kind, value = json.loads(line)
                if kind == "finished":
                    return
                if kind == "importing":
                    importing = value
                else:
                    yield Verdict(**value) if kind == "verdict" else UsageError(value)
            status = worker.wait()
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)
    if importing is None:
        raise InternalError(f"the solvers' process ended with status {status}")
    cause = "its import never ends" if status == -signal.SIGALRM else f"it ends the process (status {status})"
    yield UsageError(f"{importing} does not import: {cause}; nothing was checked")
