"""Which plugins run at each extension point, in which order, and with which weight."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from racecheck import UsageError
from refsched.config.model import MULTI_POINT, PluginEntry, Profile
from refsched.config.ordered_set import OrderedSet
from refsched.framework.interfaces import EXTENSION_POINTS, MAX_NODE_SCORE

Expansion = Callable[[list[str], list[str]], list[str]]
# kube-scheduler's order, which decides the complaint when there are several.
_CHECKING_ORDER = (
    *("preFilter", "filter", "postFilter", "reserve", "preScore", "score"),
    *("preBind", "bind", "postBind", "permit", "preEnqueue", "queueSort"),
)


def expand_multi_point(explicit: list[str], multi_point: list[str]) -> list[str]:
    """One point's order: plugins in both lists, as `explicit` has them; the rest of `multi_point`; the rest.

    `multi_point` holds only the plugins that extend the point and are not disabled there.
    """
    remaining, inherited = OrderedSet(explicit), OrderedSet(multi_point)
    overrides = []
    for name in remaining.names():
        if name in inherited:
            overrides.append(name)
            remaining.delete(name)
            inherited.delete(name)
    return overrides + inherited.names() + remaining.names()


def score_weights(entries: Sequence[PluginEntry]) -> dict[str, int] | None:
    """The first entry for a name counts, and 0 means 1. None where kube-scheduler fears an overflow."""
    weights: dict[str, int] = {}
    total = 0
    for name, weight in entries:
        if name not in weights:
            # Go subtracts the running total from the largest int64, which wraps round once that is negative.
            if total < 0:
                return None
            weights[name] = weight or 1
            total += weights[name] * MAX_NODE_SCORE
    return weights


def interface_name(point: str) -> str:
    return f"{point[0].upper()}{point[1:]}Plugin"


def complaint(profile: Profile, point: str, name: str, cause: str) -> UsageError:
    """An error at the last entry that enables the plugin at the point."""
    enabled = profile.origin["plugins"][point]["enabled"]
    entries = [each for each in enabled if each["name"].text() == name]
    return (entries[-1] if entries else enabled).error(cause)


def _order_at(profile: Profile, point: str, plugins: Mapping[str, Any], expand: Expansion) -> list[str]:
    explicit, disabled = profile.at(point).names, profile.at(point).disabled
    methods = (EXTENSION_POINTS[point], "unreserve") if point == "reserve" else (EXTENSION_POINTS[point],)

    def extends(name: str) -> bool:
        return all(callable(getattr(plugins[name], method, None)) for method in methods)

    for name in explicit:
        if not extends(name):
            raise complaint(
                profile, point, name, f'plugin "{name}" does not extend {interface_name(point)} plugin'
            )
    inherited = [
        name
        for name in profile.at(MULTI_POINT).names
        if extends(name) and name not in disabled and "*" not in disabled
    ]
    for where, names in (
        (point, explicit),
        (MULTI_POINT, [each for each in inherited if each not in explicit]),
    ):
        for index, name in enumerate(names):
            if name in names[:index]:
                cause = f'plugin "{name}" already registered as "{interface_name(point)}"'
                raise complaint(profile, where, name, cause)
    return expand(explicit, inherited)


def expand_profile(
    profile: Profile, plugins: Mapping[str, Any], expand: Expansion = expand_multi_point
) -> tuple[dict[str, list[str]], dict[str, int]]:
    """The plugins' names by extension point, and the weights of those that score."""
    order = {point: _order_at(profile, point, plugins, expand) for point in _CHECKING_ORDER}
    whose, origin = f'profile with scheduler name "{profile.scheduler_name}"', profile.origin["plugins"]
    if len(order["queueSort"]) != 1:
        raise origin.error(
            f"only one queue sort plugin required for {whose}, but got {len(order['queueSort'])}"
        )
    if not order["bind"]:
        raise origin.error(f"at least one bind plugin is needed for {whose}")
    entries = profile.at("score").enabled + profile.at(MULTI_POINT).enabled
    weights = score_weights([each for each in entries if hasattr(plugins[each.name], "score")])
    if weights is None:
        raise origin.error("total score of Score plugins could overflow: a weight is negative")
    return {point: order[point] for point in EXTENSION_POINTS}, {
        name: weights[name] for name in order["score"]
    }
