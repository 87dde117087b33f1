"""Builds a scheduler around the plugin, and plays the cluster's part in each story."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from racecheck import UsageError
from refsched.api.labels import HOSTNAME
from refsched.api.objects import ApiObject, Pod
from refsched.checking.plugins.clusters import Cluster
from refsched.checking.plugins.probe import LINGER, Probe
from refsched.checking.plugins.rules import ROLE
from refsched.cluster.api_server import ApiError, ApiServer
from refsched.cluster.clock import ManualClock
from refsched.config.model import DEFAULT_PLUGINS, MULTI_POINT, Configuration, PluginEntry, PluginSet, Profile
from refsched.framework.cycle_state import CycleState
from refsched.framework.events import ClusterEvent
from refsched.framework.handle import Handle
from refsched.framework.interfaces import PluginFactory, plugin_name
from refsched.framework.node_info import NodeInfo
from refsched.framework.parallelizer import Parallelizer
from refsched.framework.status import Status
from refsched.scheduler.algorithm import Attempt
from refsched.scheduler.inline import InlineScheduler
from refsched.scheduler.parts import Parts
from refsched.scheduler.scheduler import Scheduler

MOST_ATTEMPTS = 3
WORKERS = 4
_BARE_PROFILE = ("PrioritySort", "DefaultPreemption", "DefaultBinder")


class Stagehand:
    """The other plugin: it fails pods at chosen points, forces preemption, and ends endless retries."""

    def __init__(self, args: Mapping[str, Any], handle: Handle) -> None:
        self._attempts: Counter[str] = Counter()

    def events_to_register(self) -> Sequence[ClusterEvent]:
        return ()

    def pre_filter(self, state: CycleState, pod: Pod, nodes: Sequence[NodeInfo]) -> Status | None:
        self._attempts[pod.uid] += 1
        return Status.unresolvable("tried often enough") if self._attempts[pod.uid] > MOST_ATTEMPTS else None

    def filter(self, state: CycleState, pod: Pod, node_info: NodeInfo) -> Status | None:
        role = pod.annotations.get(ROLE)
        is_full = sum(each.annotations.get(ROLE) == "victim" for each in node_info.pods) > 1
        return (
            Status.unschedulable("no room") if role == "misfit" or (role == "preemptor" and is_full) else None
        )

    def score(self, state: CycleState, pod: Pod, node_info: NodeInfo) -> int:
        """Without any Score plugin the scheduler would stop at the first node that fits."""
        return 0

    def reserve(self, state: CycleState, pod: Pod, node_name: str) -> Status | None:
        return self._fails(pod, "fails Reserve")

    def unreserve(self, state: CycleState, pod: Pod, node_name: str) -> None:
        pass

    def permit(self, state: CycleState, pod: Pod, node_name: str) -> Status | None:
        return self._fails(pod, "fails Permit")

    def pre_bind(self, state: CycleState, pod: Pod, node_name: str) -> Status | None:
        return self._fails(pod, "fails PreBind")

    @staticmethod
    def _fails(pod: Pod, role: str) -> Status | None:
        return Status.unschedulable(role) if pod.annotations.get(ROLE) == role else None


class Backwards(Parallelizer):
    def until(self, pieces: int, work: Callable[[int], bool | None], name: str = "worker") -> None:
        super().until(pieces, lambda index: work(pieces - 1 - index), name)


def configured(
    plugin: PluginFactory, args: Mapping[str, Any] | None, given: Configuration | None
) -> Configuration:
    """One profile, with the stagehand first: the author's that enables the plugin, or else a bare one."""
    name = plugin_name(plugin)
    if not isinstance(given, Configuration | None):
        raise UsageError("a configuration comes from load_configuration(path) or parse_configuration(text)")
    entries = [*_BARE_PROFILE]
    if name not in entries and name in (each.name for each in DEFAULT_PLUGINS):
        entries.insert(1, name)
    profiles = (
        given.profiles
        if given
        else (Profile(plugins={MULTI_POINT: PluginSet(tuple(map(PluginEntry, entries)))}),)
    )
    profiles = tuple(_by_own_name(each, plugin) for each in profiles)
    profile = next(
        (each for each in profiles if any(name in at.names for at in each.plugins.values())), profiles[0]
    )
    everywhere = profile.at(MULTI_POINT)
    everywhere = replace(everywhere, enabled=(PluginEntry("Stagehand"), *everywhere.enabled))
    arguments = {**profile.arguments, **({} if args is None else {name: args})}
    profile = replace(profile, plugins={**profile.plugins, MULTI_POINT: everywhere}, arguments=arguments)
    return replace(given or Configuration(), profiles=(profile,))


def _by_own_name(profile: Profile, plugin: PluginFactory) -> Profile:
    """A plugin that is named by its import path would be built without the probe."""
    path = f":{getattr(plugin, '__qualname__', '')}"

    def own(name: str) -> str:
        return plugin_name(plugin) if name.endswith(path) else name

    plugins = {
        point: PluginSet(
            tuple(PluginEntry(own(name), weight) for name, weight in each.enabled),
            tuple(map(own, each.disabled)),
        )
        for point, each in profile.plugins.items()
    }
    return replace(
        profile, plugins=plugins, arguments={own(name): each for name, each in profile.arguments.items()}
    )


@dataclass(frozen=True)
class Setting:
    cluster: Cluster
    configuration: Configuration
    parts: Parts


class Play:
    """One run of one story, on threads or inline. `attempts` are its scheduling cycles."""

    def __init__(self, setting: Setting, probe: Probe, threaded: bool) -> None:
        self._setting, self._cluster, self._probe, self._threaded = setting, setting.cluster, probe, threaded
        self.attempts: list[Attempt] = []

    def workers(self) -> None:
        """Filter and Score on all nodes at once, two of which have a nominated pod and so a cloned state."""
        first = self._pod(0)
        nominees = [replace(self._pod(1, f"nominee-{index}"), scheduler_name="another") for index in range(2)]
        with self._scheduler([first, self._pod(1), *nominees]) as scheduler:
            self._pause(scheduler, 1)

    def binding(self) -> None:
        """Pods arrive while earlier ones are bound, and some fail after Reserve."""
        cluster = self._cluster
        pods = [*map(self._pod, range(3 if self._threaded else max(3, len(cluster.pending))))]
        for index, role in enumerate(("fails PreBind", "fails Permit", "fails Reserve", "")):
            pods.insert(2 + 2 * index, self._pod(0, f"late-{index}", role))
        with self._scheduler([]) as scheduler:
            scheduler.api.fail("bind", pods[1].key)
            for pod in pods:
                scheduler.api.create(pod)
                self._pause(scheduler, 1.3 * LINGER)
            self._pause(scheduler, 1)

    def events(self) -> None:
        """Objects of every kind change while pods are scheduled, and pods that fit nowhere wait."""
        cluster = self._cluster
        self._probe.slow_cycles = True
        node, touched = cluster.nodes[0], {ROLE: "touched"}
        extra = replace(node, name="node-new", labels={**node.labels, HOSTNAME: "node-new"})
        kinds = {each.kind: each for each in cluster.others}.values()
        with self._scheduler([self._pod(0, role, role) for role in ("misfit", "refused")]) as scheduler:
            api = scheduler.api
            changes: list[list[Callable[[], object]]] = [
                [lambda: api.create(extra), lambda: api.patch(node, labels={**node.labels, **touched})],
                [lambda: [api.patch(each, annotations={**each.annotations, **touched}) for each in kinds]],
                [lambda: api.delete(extra), *(partial(api.delete, each) for each in cluster.bound[:1])],
            ]
            changes[1].append(lambda: api.create(self._pod(0, "late")))
            for index, batch in enumerate(changes):
                self._pause(scheduler, 0.2)
                api.create(self._pod(index))
                self._pause(scheduler, LINGER / 2)
                for change in batch:
                    with suppress(ApiError):
                        change()
            self._pause(scheduler, 1)

    def preemption(self) -> None:
        """Victims are taken off clones of several nodes at once, and put back."""
        lowest = min(each.priority for each in (*self._cluster.pending, *self._cluster.bound)) - 1
        victims = [
            replace(
                self._pod(0, f"victim-{node.name}-{index}", "victim"), node_name=node.name, priority=lowest
            )
            for node in self._cluster.nodes
            for index in range(2)
        ]
        preemptor = replace(self._pod(0, role="preemptor"), preemption_policy="PreemptLowerPriority")
        with self._scheduler([*victims, preemptor]) as scheduler:
            self._pause(scheduler, 1)

    def _pod(self, index: int, name: str = "", role: str = "") -> Pod:
        pending = self._cluster.pending
        pod = pending[index % len(pending)]
        name = name or (pod.name if index < len(pending) else f"{pod.name}-{index}")
        annotations = type(pod.annotations)({**pod.annotations, ROLE: role}) if role else pod.annotations  # type: ignore[call-arg]
        profile = self._setting.configuration.profiles[0].scheduler_name
        return replace(pod, name=name, uid="", annotations=annotations, scheduler_name=profile)

    def _scheduler(self, pods: Iterable[Pod]) -> Scheduler:
        setting, cluster = self._setting, self._cluster
        objects: list[ApiObject] = [*cluster.others, *cluster.nodes, *cluster.bound, *pods]
        api = ApiServer(objects, clock=None if self._threaded else ManualClock())
        scheduler = (Scheduler if self._threaded else InlineScheduler)(
            api,
            setting.configuration,
            plugins=[Stagehand, self._probe],
            parallelism=WORKERS if self._threaded else 1,
            parts=setting.parts,
            on_attempt=self.attempts.append,
        )
        nominees = [each for each in api.all(Pod) if each.scheduler_name == "another" and not each.node_name]
        nodes = {each.uid: node.name for each, node in zip(nominees, cluster.nodes, strict=False)}

        def nominate(old: Pod | None, new: Pod | None) -> None:
            if new and not old:
                scheduler.nominator.add(new, nodes[new.uid])

        if nodes:
            # It runs once, while the scheduler starts, and so needs no thread.
            scheduler.informers.add_handler("nominees", Pod, nominate, lambda pod: pod.uid in nodes)
        return scheduler

    def _pause(self, scheduler: Scheduler, seconds: float) -> None:
        if isinstance(scheduler.clock, ManualClock):
            scheduler.wait_until_idle(None)
            scheduler.clock.advance(seconds)
            scheduler.wait_until_idle(None)
        else:
            time.sleep(seconds)


STORIES: Mapping[str, Callable[[Play], None]] = {
    "workers": Play.workers,
    "preemption": Play.preemption,
    "binding": Play.binding,
    "events": Play.events,
}
