"""What scenarios are set up with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from refsched.api.builders import make_pod
from refsched.api.objects import Pod
from refsched.cluster.clock import ManualClock
from refsched.config.model import Configuration
from refsched.config.reader import parse_configuration
from refsched.scheduler.scheduler import Scheduler


def only(*plugins: str, score: Sequence[Mapping[str, Any]] = (), **settings: Any) -> Configuration:
    """These plugins, a queue sort and the binder: each plugin left out makes every schedule shorter."""
    sorter = () if "Coscheduling" in plugins else ("PrioritySort",)
    enabled = [{"name": name} for name in (*sorter, *plugins, "DefaultBinder")]
    multi_point = {"disabled": [{"name": "*"}], "enabled": enabled}
    profile = {"plugins": {"multiPoint": multi_point, "score": {"enabled": list(score)}}}
    return parse_configuration({"profiles": [profile], **settings})


def nominee(node_name: str) -> Pod:
    """A pod that is promised a node, so that Filter clones the CycleState there. It needs SchedulingGates."""
    return make_pod("nominee", priority=10, nominated_node_name=node_name, scheduling_gates=("waiting",))


def settle(scheduler: Scheduler) -> None:
    # With no timeout, a hang is reported as the deadlock that it is.
    scheduler.wait_until_idle(None)


def advance(scheduler: Scheduler, seconds: float) -> None:
    assert isinstance(scheduler.clock, ManualClock)
    scheduler.clock.advance(seconds)
