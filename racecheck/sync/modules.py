"""Imports: what a module's body does comes before everything that follows its import."""

from _thread import get_ident

from racecheck.instrument import imports
from racecheck.shadow import _core
from racecheck.sync.patches import Patches


def install(patches: Patches) -> None:
    began: dict[tuple[int, str], int] = {}

    def begin(name: str) -> None:
        began[get_ident(), name] = _core.begin_import()

    patches.listen(imports.before_import, begin)
    patches.listen(imports.after_import, lambda name: _core.end_import(began.pop((get_ident(), name), 0)))
