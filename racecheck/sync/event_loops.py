"""asyncio: a loop's callbacks follow whatever was handed to it with `call_soon_threadsafe`."""

from typing import Any

from racecheck.shadow import _core
from racecheck.sync.patches import Patches


def install(patches: Patches) -> None:
    def install_loop(module: Any) -> None:
        patches.around(
            module.BaseEventLoop, "call_soon_threadsafe", before=lambda loop, *_, **__: _core.release(loop)
        )
        patches.around(module.events.Handle, "_run", before=lambda handle: _core.acquire(handle._loop))

    patches.when_imported("asyncio.base_events", install_loop)
