"""Loads an incident from a file of the user's."""

from __future__ import annotations

import importlib.util
import os
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from zlib import crc32

from racecheck import UsageError
from refsched.incidents._record import Incident


def load_incident(path: str | os.PathLike[str]) -> Incident:
    """Runs a Python file, which may import its neighbours, and returns its `INCIDENT`."""
    file, shown = Path(path).resolve(), repr(os.fspath(path))
    # Not the file's own name, which may be that of a module in use, as queue.py is.
    name = f"incident_{crc32(os.fsencode(file)):08x}"
    loader = SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        lines = [
            each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == str(file)
        ]
        if isinstance(error, OSError) and not lines:
            raise UsageError(f"cannot read {shown}: {error.strerror}") from error
        where = f" at line {lines[-1]}" if lines else ""
        raise UsageError(f"{shown} failed to load{where}: {type(error).__name__}: {error}") from error
    incident = getattr(module, "INCIDENT", None)
    if not isinstance(incident, Incident):
        raise UsageError(
            f"{shown} defines no INCIDENT = Incident(...); `racecheck triage --skeleton` writes such a file"
        )
    return incident
