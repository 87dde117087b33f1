"""Tells an observer when each call of a plugin starts and ends."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from refsched.api.objects import Pod
from refsched.framework.cycle_state import CycleState
from refsched.framework.node_info import NodeInfo
from refsched.queue.entry import QueuedPodInfo


@dataclass(frozen=True)
class PluginCall:
    """`point` is Go's name: Filter, AddPod, NormalizeScore, Unreserve and so on.

    Once `ended`, `result` is what the plugin returned or raised.
    """

    plugin: str
    point: str
    pod: Pod
    node: str | None
    state: CycleState | None
    ended: bool = False
    result: Any = None


# Runs on the plugin's own thread. A lock that it takes orders the workers, and so can hide their races.
Observer = Callable[[PluginCall], None]


def observed(method: Callable[..., Any], plugin: str, point: str, observer: Observer) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        first, last = arguments[0], arguments[-1]
        if isinstance(first, QueuedPodInfo | Pod):
            pod, node, state = first if isinstance(first, Pod) else first.pod, None, None
        else:
            node = last.name if isinstance(last, NodeInfo) else last if isinstance(last, str) else None
            pod, state = arguments[1], first
        observer(PluginCall(plugin, point, pod, node, state))
        try:
            result = method(*arguments)
        except Exception as error:
            observer(PluginCall(plugin, point, pod, node, state, True, error))
            raise
        observer(PluginCall(plugin, point, pod, node, state, True, result))
        return result

    return call
