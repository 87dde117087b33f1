"""Decides which accesses of a long test take no step. `shadow/c/filter.c` hides them.

A scheduling point is hidden until it has taken part in a data race. The schedule that shows one has a trace
with gaps, and the search starts again from what is now known.
"""

from __future__ import annotations

from collections.abc import Callable
from sys import _getframe

from racecheck.explorer.trace.numbering import point_of_site
from racecheck.explorer.trace.outcome import Outcome
from racecheck.explorer.uninstrumented.footprints import READING_BUILTINS, Footprints
from racecheck.primitives.locks import GUARDED_FIELDS
from racecheck.shadow import _core
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

LONG_TRACE = 3_000
"""A shorter schedule is searched with every step."""
SHOWN, HIDDEN, HIDDEN_AND_SPLIT = range(3)
"""How a site is treated. At the last, each object gets a location for each attribute at once."""


class AccessFilter:
    """One search's. The accesses of `cached_codes` are never hidden, since a miss of their cache matters."""

    is_on = False

    def __init__(self, cached_codes: set[int], footprints: Footprints) -> None:
        self._cached_codes, self._sort_of = cached_codes, footprints.sort_of
        self._points: dict[_core.Site, int] = {}
        self._racing: set[int] = set()
        self._splitting: set[_core.Site] = set()
        self._names = set(GUARDED_FIELDS)
        self._has_learned = True
        self._outcome: Outcome | None = None

    def begin(self, outcome: Outcome, on_stretch: Callable[[], object]) -> None:
        """At the start of a schedule, or in the middle of the first long one."""
        if not self.is_on:
            outcome.has_gaps_in_trace()
        _core.begin_filter(self._treatment, on_stretch, READING_BUILTINS, self._sort_of, self._has_learned)
        self.is_on, self._has_learned, self._outcome = True, False, outcome

    def _treatment(self, site: _core.Site) -> int:
        frame = _getframe(1)
        point = self._points[site] = self._points.get(site) or point_of_site(site, frame)
        if point in self._racing or site.name in self._names or id(frame.f_code) in self._cached_codes:
            return SHOWN
        return HIDDEN_AND_SPLIT if site in self._splitting else HIDDEN

    def writes_class(self, name: str) -> None:
        """Any instance may read it."""
        if self._outcome and name not in self._names:
            self._names.add(name)
            self._learn()

    def end(self) -> None:
        if self._outcome:
            self._outcome.hid_steps, racing, to_split = _core.end_filter()
            if racing or to_split:
                self._splitting |= to_split
                self._racing.update(map(self._points.__getitem__, racing))
                self._learn()
            self._outcome = None

    def _learn(self) -> None:
        assert self._outcome
        self._has_learned = True
        self._outcome.has_gaps_in_trace()
