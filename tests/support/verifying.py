"""Runs `racecheck verify` as a user does."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from racecheck.cli.main import main


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def by_name(self):
        return {each["property"]: each for each in json.loads(self.out)}


def verify(*words):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = main(["verify", *map(str, words)])
    return Run(status, out.getvalue(), err.getvalue())
