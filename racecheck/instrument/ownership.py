"""Tells the project's own packages from its dependencies, where both are installed in one folder."""

from __future__ import annotations

import configparser
import contextlib
import json
import re
import tomllib
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlparse

SOURCE_FOLDERS = ("", "src", "lib")
UNREADABLE = (OSError, ValueError, LookupError, TypeError, configparser.Error)


def _normalised(distribution: str) -> str:
    return re.sub(r"[-_.]+", "_", distribution).lower()


def _declared_names(root: Path) -> set[str]:
    names = set()
    for keys in (("project", "name"), ("tool", "poetry", "name")):
        with contextlib.suppress(*UNREADABLE):
            entry = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8-sig"))
            for key in keys:
                entry = entry[key]
            names.add(_normalised(str(entry)))
    with contextlib.suppress(*UNREADABLE):
        settings = configparser.ConfigParser(interpolation=None)
        settings.read(root / "setup.cfg", encoding="utf-8-sig")
        names.add(_normalised(settings["metadata"]["name"]))
    return names


def _top_package(path: str, files: set[str]) -> str:
    """The module or ordinary package that holds a file. A namespace above it is shared with others."""
    parts = path.removesuffix(".py").split("/")
    ends = (end for end in range(1, len(parts)) if "/".join([*parts[:end], "__init__.py"]) in files)
    return ".".join(parts[: next(ends, len(parts))])


class Ownership:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._installed: dict[str, set[str]] = {}

    def includes(self, module: str, folder: str) -> bool:
        """`folder` is where the module was imported from."""
        if folder not in self._installed:
            self._installed[folder] = self._installed_packages(Path(folder))
        parts = module.split(".")
        holders = {".".join(parts[: end + 1]) for end in range(len(parts))}
        return bool(holders & self._source_packages or holders & self._installed[folder])

    @cached_property
    def _source_packages(self) -> set[str]:
        names = {path.stem for path in self._root.glob("src/*.py")}
        for folder in (self._root / each for each in SOURCE_FOLDERS):
            for path in (*folder.glob("*/__init__.py"), *folder.glob("*/*/__init__.py")):
                names.add(".".join(path.parent.relative_to(folder).parts))
        return names

    def _installed_packages(self, folder: Path) -> set[str]:
        """Those of the distribution that the project declares, and of any built from its directory."""
        names, packages = _declared_names(self._root), set[str]()
        for record in folder.glob("*.dist-info"):
            with contextlib.suppress(*UNREADABLE):
                if _normalised(record.name.partition("-")[0]) in names or self._was_built_here(record):
                    lines = (record / "RECORD").read_text(encoding="utf-8").splitlines()
                    files = {line.split(",")[0] for line in lines}
                    packages.update(_top_package(each, files) for each in files if each.endswith(".py"))
        return packages

    def _was_built_here(self, record: Path) -> bool:
        """As `pip install .` notes."""
        origin = json.loads((record / "direct_url.json").read_bytes())["url"]
        source = Path(unquote(urlparse(str(origin)).path))
        return source.is_relative_to(self._root) or self._root.is_relative_to(source)
