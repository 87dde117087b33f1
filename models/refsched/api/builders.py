"""Short ways to make pods and nodes in tests. Other keywords are fields of `Pod` and `Node`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from refsched.api.documents import Source
from refsched.api.fields import Field
from refsched.api.labels import HOSTNAME, Labels
from refsched.api.objects import POD_GROUP_LABEL, Container, Node, Pod
from refsched.api.resources import CPU, MEMORY, PODS, counted

Quantity = str | int | float


def _quantities(caller: str, given: Mapping[str, Quantity | None]) -> dict[str, int]:
    return Field(
        {name: each for name, each in given.items() if each is not None}, Source(caller)
    ).quantities()


def make_pod(
    name: str,
    *,
    cpu: Quantity | None = None,
    memory: Quantity | None = None,
    resources: Mapping[str, Quantity] | None = None,
    labels: Labels | None = None,
    group: str | None = None,
    **fields: Any,
) -> Pod:
    """A pod of one container: `make_pod("web", cpu="250m", priority=10)`. `group` names its PodGroup."""
    requests = _quantities("make_pod", {CPU: cpu, MEMORY: memory, **(resources or {})})
    fields.setdefault("containers", (Container(requests=requests),))
    return Pod(name=name, labels={**(labels or {}), **({POD_GROUP_LABEL: group} if group else {})}, **fields)


def make_node(
    name: str,
    *,
    cpu: Quantity = 4,
    memory: Quantity = "16Gi",
    pods: int = 110,
    resources: Mapping[str, Quantity] | None = None,
    labels: Labels | None = None,
    **fields: Any,
) -> Node:
    """A node with its hostname label: `make_node("a", cpu=8, labels={"disk": "ssd"})`."""
    allocatable = _quantities("make_node", {CPU: cpu, MEMORY: memory, PODS: pods, **(resources or {})})
    return Node(
        name=name, labels={HOSTNAME: name, **(labels or {})}, allocatable=counted(allocatable), **fields
    )
