"""File names as reports give them."""

from __future__ import annotations

import os
import re
import sysconfig
from functools import cache
from pathlib import Path

_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
try:
    _STARTED_IN = Path.cwd()  # Tests move, and may delete where they were.
except OSError:
    _STARTED_IN = Path(os.sep)


def is_installed(path: str) -> bool:
    return bool(_INSTALLED.match(path)) or path.startswith((_STANDARD_LIBRARY, "<"))


@cache
def relative_to(root: Path, path: str) -> str:
    """With forward slashes if it is under `root`, and otherwise as it is."""
    if os.path.isabs(path):
        for resolve in (os.path.normpath, os.path.realpath):
            file, folder = Path(resolve(path)), resolve(root)
            if file.is_relative_to(folder):
                return file.relative_to(folder).as_posix()
    return path


def absolute_under(root: Path, path: str) -> str:
    return path if path.startswith("<") else os.path.normpath(root / path)


def short_path(path: str, root: Path | None = None) -> str:
    """For people: an installed file starts at its package."""
    inside = _INSTALLED.sub("", path)
    return relative_to(root or _STARTED_IN, path) if inside == path else inside.replace(os.sep, "/")


def project_folder(start: Path) -> Path:
    """The nearest folder with a pyproject.toml, inside the repository if there is one, or else `start`."""
    for folder in (start, *start.parents):
        if os.path.isfile(folder / "pyproject.toml"):
            return folder
        if os.path.exists(folder / ".git"):
            break
    return start


def repository_folder(start: Path) -> Path:
    return next((folder for folder in (start, *start.parents) if os.path.exists(folder / ".git")), start)
