"""The rules that draw a profile and change the cluster. Their arguments print as plain literals."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from operator import index
from typing import Any, ClassVar, TypeVar

from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule

from racecheck import ThreadMachine, UsageError
from refsched.api.builders import make_node, make_pod
from refsched.api.objects import ApiObject, Node, Pod, PodGroup, Taint
from refsched.checking.machines.audited import AuditedScheduler
from refsched.checking.machines.samples import OPTIONAL, RESCORED, SAMPLES, configuration
from refsched.cluster.api_server import ApiServer, NotFoundError
from refsched.cluster.clock import ManualClock
from refsched.framework.interfaces import PluginFactory, plugin_name
from refsched.plugins.volcano_devices import VGPU_NUMBER, VGPU_SHARES
from refsched.scheduler.parts import Parts

T = TypeVar("T", bound=ApiObject)
MOST_PODS, MOST_NODES, MOST_GROUPS = 7, 3, 2
SSD = {"disk": "ssd"}

# By name, the fields of each kind of pod and of each change. The first is what an example shrinks to.
POD_KINDS: dict[str, dict[str, Any]] = {
    "plain": {},
    "urgent": {"priority": 10},
    "gpu": {},
    "needs-ssd": {"node_selector": SSD},
    "gated": {"scheduling_gates": ("example.com/hold",)},
}
NODE_CHANGES = ("relabel", "cordon", "taint", "resize")

_cpu = st.integers(1, 3)
_node_cpu = st.integers(2, 4)
_machine, _position = st.runner(), st.integers(0, 15)


@st.composite
def _some(draw: st.DrawFn, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in names if draw(st.booleans()))


@st.composite
def _made(draw: st.DrawFn, attribute: str) -> str:
    names: list[str] = getattr(draw(_machine), attribute)
    return names[draw(_position) % len(names)]


# `index` turns one of CrossHair's symbolic numbers into a real one, which can be parsed as a quantity.
@cache
def _pod(name: str, cpu: int, kind: str, group: str | None, has_devices: bool) -> Pod:
    devices = {VGPU_NUMBER: 1, **({VGPU_SHARES[0]: 1000} if has_devices else {})} if kind == "gpu" else {}
    return make_pod(name, cpu=index(cpu), resources=devices, group=group, **POD_KINDS[kind])


@cache
def _node(name: str, cpu: int) -> Node:
    return make_node(name, cpu=index(cpu), resources={VGPU_NUMBER: 1})


def _one_of(value: str, known: Sequence[str], what: str) -> str:
    if value not in known:
        raise UsageError(f"unknown {what} {value!r}; use one of {', '.join(known)}")
    return value


class ClusterEvents(ThreadMachine):
    """Objects are named in order: pod-1, node-1, gang-1. A rule for one that has gone does nothing."""

    may_spin = False
    parts: ClassVar[Parts] = Parts()
    plugins: ClassVar[Sequence[PluginFactory]] = ()
    """One replaces the built-in plugin of its name, in the profiles that have it; others are always on."""

    def __init__(self) -> None:
        super().__init__()
        self.api = ApiServer(clock=ManualClock())
        self.failures_injected = 0
        self._optional: tuple[str, ...] = ()
        self._pods: list[str] = []
        self._nodes: list[str] = []
        self._groups: list[str] = []
        self._counts = dict.fromkeys(("pod", "node", "gang"), 0)

    @initialize(
        plugins=_some(OPTIONAL),
        rescored=st.lists(st.sampled_from(RESCORED), unique=True, max_size=3).map(tuple),
        parallelism=st.integers(2, 3),
        nodes=st.lists(_node_cpu, min_size=1, max_size=MOST_NODES),
        pods=st.lists(_cpu, max_size=2),
    )
    def start(
        self,
        plugins: Sequence[str] = (),
        rescored: Sequence[str] = (),
        parallelism: int = 2,
        nodes: Sequence[int] = (2,),
        pods: Sequence[int] = (),
    ) -> None:
        """`rescored` plugins get a weight of their own at Score. `nodes` and `pods` give the cpu of each."""
        self._optional = tuple(_one_of(name, OPTIONAL, "sample plugin") for name in plugins)
        for cpu in nodes:
            self.add_node(cpu)
        for cpu in pods:
            self.add_pod(cpu)
        given = [each for each in self.plugins if plugin_name(each) not in set(OPTIONAL) - set(plugins)]
        taken = {plugin_name(each) for each in given}
        given += [each for name, each in SAMPLES.items() if name in plugins and name not in taken]
        profiles = configuration(self._optional, tuple(rescored))
        self.scheduler = AuditedScheduler(self, self.api, profiles, given, self.parts, parallelism)
        (self.framework,) = self.scheduler.profiles.values()
        self.scheduler.start()

    def has_gangs(self) -> bool:
        return "Coscheduling" in self._optional

    @precondition(lambda self: self._counts["pod"] < MOST_PODS)
    @rule(cpu=_cpu, kind=st.sampled_from(list(POD_KINDS)))
    def add_pod(self, cpu: int = 1, kind: str = "plain") -> None:
        self._add_pod(cpu, kind, None)

    @precondition(lambda self: self._pods)
    @rule(pod=_made("_pods"))
    def update_pod(self, pod: str) -> None:
        """Lifts its scheduling gate if it has one, and else changes a label."""
        if stored := self._stored(Pod, pod):
            touched = {**stored.labels, "revision": str(stored.resource_version)}
            self._patch(
                stored, **({"scheduling_gates": ()} if stored.scheduling_gates else {"labels": touched})
            )

    @precondition(lambda self: self._pods)
    @rule(pod=_made("_pods"))
    def delete_pod(self, pod: str) -> None:
        self._delete(Pod, pod, self._pods)

    @precondition(lambda self: len(self._nodes) < MOST_NODES)
    @rule(cpu=_node_cpu)
    def add_node(self, cpu: int = 2) -> None:
        self.api.create(_node(self._name("node", self._nodes), cpu))

    @precondition(lambda self: self._nodes)
    @rule(node=_made("_nodes"), change=st.sampled_from(NODE_CHANGES))
    def update_node(self, node: str, change: str = "relabel") -> None:
        """Each change is undone by the next of its kind. A resize is between two cpus and four."""
        _one_of(change, NODE_CHANGES, "change")
        if stored := self._stored(Node, node):
            labels = {key: value for key, value in stored.labels.items() if key not in SSD}
            fields: dict[str, dict[str, Any]] = {
                "relabel": {"labels": labels if labels != stored.labels else labels | SSD},
                "cordon": {"unschedulable": not stored.unschedulable},
                "taint": {"taints": () if stored.taints else (Taint("example.com/drain"),)},
                "resize": {
                    "allocatable": _node(node, 2 if stored.allocatable["cpu"] > 2000 else 4).allocatable
                },
            }
            self._patch(stored, **fields[change])

    @precondition(lambda self: self._nodes)
    @rule(node=_made("_nodes"))
    def delete_node(self, node: str) -> None:
        self._delete(Node, node, self._nodes)

    @precondition(lambda self: self.has_gangs() and self._counts["gang"] < MOST_GROUPS)
    @rule(size=st.integers(2, 4), missing=st.integers(0, 1), cpu=st.integers(1, 2))
    def add_group(self, size: int = 2, missing: int = 0, cpu: int = 1) -> None:
        """A gang that needs `size` members, and all but `missing` of them."""
        name = self._name("gang", self._groups)
        self.api.create(PodGroup(name=name, min_member=size))
        for _ in range(size - missing):
            self._add_pod(cpu, "plain", name)

    @precondition(lambda self: self._groups and self._counts["pod"] < MOST_PODS)
    @rule(group=_made("_groups"), cpu=st.integers(1, 2))
    def add_member(self, group: str, cpu: int = 1) -> None:
        self._add_pod(cpu, "plain", group)

    @precondition(lambda self: self._groups)
    @rule(group=_made("_groups"), size=st.integers(2, 4))
    def update_group(self, group: str, size: int) -> None:
        if stored := self._stored(PodGroup, group):
            self._patch(stored, min_member=size)

    @precondition(lambda self: self._groups)
    @rule(group=_made("_groups"))
    def delete_group(self, group: str) -> None:
        self._delete(PodGroup, group, self._groups)

    @precondition(lambda self: self.failures_injected < 3)
    @rule()
    def fail_bind(self) -> None:
        """The API server refuses the next bind."""
        self.failures_injected += 1
        self.api.fail("bind")

    @rule(seconds=st.sampled_from([1, 2, 5, 11, 31, 330]))
    def advance_clock(self, seconds: float = 1) -> None:
        assert isinstance(self.api.clock, ManualClock)
        self.api.clock.advance(seconds)

    def _name(self, kind: str, names: list[str]) -> str:
        self._counts[kind] += 1
        names.append(f"{kind}-{self._counts[kind]}")
        return names[-1]

    def _add_pod(self, cpu: int, kind: str, group: str | None) -> None:
        _one_of(kind, list(POD_KINDS), "kind of pod")
        self.api.create(
            _pod(self._name("pod", self._pods), cpu, kind, group, "VolcanoDevices" in self._optional)
        )

    def _stored(self, kind: type[T], name: str) -> T | None:
        return self.api.get(kind, name if kind is Node else f"default/{name}")

    # A request may wait for a paused thread, and a victim of preemption may go meanwhile.

    def _patch(self, stored: ApiObject, **fields: Any) -> None:
        with suppress(NotFoundError):
            self.api.patch(stored, **fields)

    def _delete(self, kind: type[T], name: str, names: list[str]) -> None:
        if name in names:
            names.remove(name)
        if stored := self._stored(kind, name):
            with suppress(NotFoundError):
                self.api.delete(stored)
