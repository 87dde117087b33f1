"""`functools.cache` and `lru_cache`: getting a cached object follows the call that built it."""

import functools

from racecheck.shadow import _core
from racecheck.sync.patches import Patches


def install(patches: Patches) -> None:
    _core.order_cached_results(type(functools.cache(int)))
