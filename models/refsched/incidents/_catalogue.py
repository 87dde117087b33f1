"""Finds the incidents of this package."""

from __future__ import annotations

import difflib
import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

from racecheck import UsageError
from refsched.incidents._record import Incident


@cache
def all_incidents() -> tuple[Incident, ...]:
    """Every incident that ships with the package, by name."""
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    names = sorted(module.name for module in modules if not module.name.startswith("_"))
    return tuple(import_module(f"{__package__}.{name}").INCIDENT for name in names)


def find_incident(name: str) -> Incident:
    """The incident with this name or reference. Raises `UsageError`, naming the nearest, if there is none."""
    wanted = name.strip().lower()
    by_key = {key: each for each in all_incidents() for key in (each.name, *each.references)}
    if wanted in by_key:
        return by_key[wanted]
    nearest = [key for key in by_key if wanted and wanted in key]
    nearest = nearest or difflib.get_close_matches(wanted, by_key, n=1, cutoff=0.5)
    hint = f"did you mean {by_key[nearest[0]].name!r}? " if nearest else ""
    raise UsageError(f"no incident is named {name!r}; {hint}`racecheck incidents` lists them")
