"""Finds the incidents of this package."""

from __future__ import annotations

import difflib
import pkgutil
import re
from functools import cache
from importlib import import_module
from pathlib import Path

from racecheck import UsageError
from refsched.incidents._record import Incident

_ADDRESS = re.compile(r"https?://(?:www\.)?github\.com/([^/]+/[^/]+)/(?:issues|pull)/(\d+)(?:[/#?].*)?")


@cache
def all_incidents() -> tuple[Incident, ...]:
    """Every incident that ships with the package, by name."""
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    names = sorted(module.name for module in modules if not module.name.startswith("_"))
    return tuple(import_module(f"{__package__}.{name}").INCIDENT for name in names)


def as_reference(text: str) -> str:
    """`owner/repo#N` for the address of a GitHub issue or pull request, and any other text as it is."""
    found = _ADDRESS.fullmatch(text)
    return f"{found[1]}#{found[2]}" if found else text


def find_incident(name: str) -> Incident:
    """The incident with this name or reference. Raises `UsageError`, naming the nearest, if there is none."""
    wanted = as_reference(name.strip().lower())
    by_key = {key: each for each in all_incidents() for key in (each.name, *each.references)}
    if wanted in by_key:
        return by_key[wanted]
    nearest = [key for key in by_key if wanted and wanted in key]
    nearest = nearest or difflib.get_close_matches(wanted, by_key, n=1, cutoff=0.5)
    hint = f"did you mean {by_key[nearest[0]].name!r}? " if nearest else ""
    raise UsageError(f"no incident is named {name!r}; {hint}`racecheck incidents` lists them")
