"""`--race-shards`: one test's search as several items, which xdist can spread."""

from __future__ import annotations

import re
from collections.abc import Generator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from racecheck.explore.options import Options
    from racecheck.pytest_plugin.settings import Settings

_SUFFIX = re.compile(r"(?:\[race-shard-(\d+)\]|-race-shard-(\d+)(?=\]$))")
# A schedule seeds the program's own `random` with the lower bits, which all shards share.
SEED_STRIDE = 2**32
SAMPLERS = ("pct", "pos", "pct", "random")


def unsharded(nodeid: str) -> str:
    return _SUFFIX.sub("", nodeid)


def shard_number(nodeid: str) -> int:
    """The test's own item is shard 1."""
    match = _SUFFIX.search(nodeid)
    return int(match[1] or match[2]) if match else 1


class ShardPlugin:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._split: set[str] = set()

    def share(self, options: Options, nodeid: str) -> Options:
        """This item's part of the search. Only shard 1 is systematic; the others would repeat it."""
        from racecheck.explore.options import DEFAULT_SECONDS

        if unsharded(nodeid) not in self._split:
            return options
        index, count = shard_number(nodeid) - 1, self._settings.shards
        seconds = options.seconds or (None if options.schedules else DEFAULT_SECONDS)
        samples = index and options.strategy == "auto"
        return replace(
            options,
            strategy=SAMPLERS[(index - 1) % len(SAMPLERS)] if samples else options.strategy,
            schedules=options.schedules and max(1, (options.schedules + count - 1 - index) // count),
            seconds=seconds and seconds / count,
            seed=(options.seed or 0) + index * SEED_STRIDE,
        )

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_pycollect_makeitem(self) -> Generator[None, Any, Any]:
        made = yield
        if not isinstance(made, list):
            return made
        return [shard for item in made for shard in self._shards_of(item)]

    def _shards_of(self, item: Any) -> list[Any]:
        if type(item) is not pytest.Function or not self._can_split(item):
            return [item]
        self._split.add(item.nodeid)
        stem = f"{item.name[:-1]}-" if item.name.endswith("]") else f"{item.name}["
        copies = [
            pytest.Function.from_parent(
                item.parent,
                name=f"{stem}race-shard-{number}]",
                callspec=getattr(item, "callspec", None),
                fixtureinfo=item._fixtureinfo,
                originalname=item.originalname,
            )
            for number in range(2, self._settings.shards + 1)
        ]
        return [item, *copies]

    def _can_split(self, item: pytest.Function) -> bool:
        marker = item.get_closest_marker("race_explore")
        if item.get_closest_marker("race_ignore") or getattr(item.obj, "is_hypothesis_test", False):
            return False
        if marker and self._settings.strategy == "auto":
            return marker.kwargs.get("strategy") != "dpor" and not marker.kwargs.get("replay")
        return bool(marker or self._settings.explore)
