"""Report files, in the format that their name asks for."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TextIO

from racecheck.errors import UsageError
from racecheck.findings.model import Report
from racecheck.report import terminal

VERSION = 1


def render_json(report: Report) -> str:
    return json.dumps({"version": VERSION, **asdict(report)}, indent=2) + "\n"


FORMATS: dict[str, Callable[[Report], str]] = {".json": render_json}


def check_writable(path: Path) -> None:
    """Fail now, rather than after the run that the report is for."""
    if path.suffix.lower() not in FORMATS:
        raise UsageError(f"cannot tell the format of the report {path}: end its name in {', '.join(FORMATS)}")
    if path.is_dir():
        raise UsageError(f"cannot write the report {path}: it is a folder")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UsageError(f"cannot write the report {path}: {error.strerror}") from None


def write_atomically(path: Path, text: str) -> None:
    path = Path(os.path.realpath(path))
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def write_report(report: Report, path: Path) -> None:
    check_writable(path)
    write_atomically(path, FORMATS[path.suffix.lower()](report))


def deliver(report: Report, paths: Iterable[Path], *, as_json: bool, text_to: TextIO) -> None:
    if as_json:
        print(render_json(report), end="")
    else:
        print(terminal.render_report(report, shutil.get_terminal_size().columns), file=text_to)
    for path in paths:
        write_report(report, path)
