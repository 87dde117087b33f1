"""The phases of a plugin, and the rules that it must keep in them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

PHASES: Mapping[str, str] = {
    "less": "QueueSort",
    **{
        method: method.title().replace("_", "")
        for method in (
            *("pre_enqueue", "pre_filter", "add_pod", "remove_pod", "filter", "post_filter", "pre_score"),
            *("score", "normalize_score", "reserve", "unreserve", "permit", "pre_bind", "bind", "post_bind"),
        )
    },
}
ROLE = "racecheck.example/role"
"""An annotation that says what is to happen to a pod."""
HANDLER, HINT = "EventHandler", "QueueingHint"
BINDING = frozenset({"PreBind", "Bind", "PostBind", "Unreserve"})
UNDER_THE_QUEUE_LOCK = frozenset({HINT, "PreEnqueue", "QueueSort"})
BESIDE_THE_CYCLE = BINDING | UNDER_THE_QUEUE_LOCK | {HANDLER}

CURES: Mapping[str, str] = {
    "no-race": "Guard it with one lock that every user of it shares, or give each user its own copy.",
    "no-deadlock": "Take locks in one order, and do not call the framework while holding one.",
    "no-exception": "An exception stops the scheduler, as a panic would. Return Status.error(...) instead.",
    "read-only": "Pods, nodes and the snapshot belong to the scheduler. Change a copy.",
    "no-snapshot-outside-cycle": "Read handle.informers, or copy what you need into CycleState beforehand.",
    "clone-is-separate": "Give the value a clone method that copies all that add_pod and remove_pod change.",
    "remove-undoes-add": "Make remove_pod take back just what add_pod, or pre_filter, counted for the pod.",
    "unreserve-idempotent": "Remember what each pod reserved, and give back only that, once.",
    "score-in-range": "Return an int from 0 to 100, or scale the scores in normalize_score.",
    "node-order": "Let a node's result depend on that node and on what pre_filter or pre_score stored.",
}


class Broken(Exception):
    """A plugin broke `rule`. `place` is the file, line and function to show."""

    def __init__(self, phase: str, rule: str, detail: str, place: tuple[str, int, str]) -> None:
        super().__init__(f"{phase} breaks {rule}")
        self.phase, self.rule, self.detail, self.place = phase, rule, detail, place


def function_of(method: Callable[..., Any]) -> Any:
    """The plain function behind a bound method, a partial or a decorator, or else None."""
    for name in ("func", "__func__"):
        method = getattr(method, name, method)
    method = inspect.unwrap(method)
    return method if inspect.isfunction(method) else None


def place_of(method: Callable[..., Any]) -> tuple[str, int, str]:
    code = getattr(function_of(method), "__code__", None)
    return (code.co_filename, code.co_firstlineno, code.co_qualname) if code else ("", 0, "")
