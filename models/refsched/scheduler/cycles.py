"""A pod's way from the queue to its node: the scheduling cycle, the binding cycle, and failure in either."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from refsched.api.objects import Pod
from refsched.cache.cache import Cache, CacheError
from refsched.cluster.api_server import ApiError
from refsched.cluster.tasks import never
from refsched.framework.cycle_state import PODS_TO_ACTIVATE, CycleState, PodsToActivate
from refsched.framework.events import ASSIGNED_POD_DELETE
from refsched.framework.runtime import Framework
from refsched.framework.status import Code, Status
from refsched.framework.waiting import WaitingPod
from refsched.queue.entry import QueuedPodInfo
from refsched.queue.scheduling_queue import SchedulingQueue
from refsched.scheduler.algorithm import Algorithm, Attempt


@dataclass(frozen=True)
class Binding:
    """What a binding thread inherits. `pod` is the assumed pod, with its node."""

    framework: Framework
    state: CycleState
    entry: QueuedPodInfo
    pod: Pod
    to_activate: PodsToActivate


class Cycles:
    def __init__(
        self,
        profiles: Mapping[str, Framework],
        queue: SchedulingQueue,
        cache: Cache,
        algorithm: Algorithm,
        new_state: Callable[[], CycleState],
    ) -> None:
        self.profiles = profiles
        self.queue = queue
        self.cache = cache
        self.algorithm = algorithm
        self.new_state = new_state

    def schedule(self, entry: QueuedPodInfo) -> Attempt | None:
        """The scheduling cycle of a popped pod. Returns None for one that needs none."""
        pod = entry.pod
        if pod.deletion_timestamp is not None or self.cache.is_assumed(pod):
            self.queue.done(entry)
            return None
        framework, state, to_activate = self.profiles[pod.scheduler_name], self.new_state(), PodsToActivate()
        state.write(PODS_TO_ACTIVATE, to_activate)
        self.cache.update_snapshot(framework.handle.snapshot)
        attempt = self.algorithm.place(framework, state, pod)
        if attempt.node_name is not None:
            binding = Binding(framework, state, entry, replace(pod, node_name=attempt.node_name), to_activate)
            if status := self.reserve_and_permit(binding):
                attempt.fail(status)
        if attempt.message is not None:
            self.handle_failure(framework, entry, attempt)
        return attempt

    def reserve_and_permit(self, binding: Binding) -> Status | None:
        """On success the binding is under way, and the entry is no longer this thread's."""
        framework, state, pod = binding.framework, binding.state, binding.pod
        try:
            self.cache.assume_pod(pod)
        except CacheError as error:
            return Status.error(str(error))
        self.queue.nominator.delete(pod)
        answer = framework.run_reserve_plugins(state, pod, pod.node_name) or framework.run_permit_plugins(
            state, pod, pod.node_name
        )
        if isinstance(answer, Status):
            self.roll_back(binding)
            return answer
        self.activate_requested(binding)
        is_parked = answer.is_undecided if answer else never
        framework.handle.tasks.spawn(f"binding {pod.key}", lambda: self.bind(binding, answer), is_parked)
        return None

    def bind(self, binding: Binding, waiting: WaitingPod | None) -> None:
        """The binding cycle."""
        framework, state, pod = binding.framework, binding.state, binding.pod
        status = framework.wait_on_permit(waiting) if waiting else None
        if status is None:
            self.queue.done(binding.entry)
            status = framework.run_pre_bind_plugins(state, pod, pod.node_name)
        if status is None:
            status = framework.run_bind_plugins(state, pod, pod.node_name)
            self.cache.finish_binding(pod)
        if status is None:
            framework.run_post_bind_plugins(state, pod, pod.node_name)
            self.activate_requested(binding)
        else:
            self.handle_binding_failure(binding, status)

    def activate_requested(self, binding: Binding) -> None:
        if pods := binding.to_activate.take():
            self.queue.activate(pods)

    def roll_back(self, binding: Binding) -> bool:
        """Returns whether the pod's room on its node was freed."""
        binding.framework.run_unreserve_plugins(binding.state, binding.pod, binding.pod.node_name)
        try:
            self.cache.forget_pod(binding.pod)
        except CacheError:
            return False
        return True

    def handle_binding_failure(self, binding: Binding, status: Status) -> None:
        pod, attempt = binding.pod, Attempt(binding.pod)
        attempt.fail(status)
        # Later cycles saw this pod on its node, so its going is an event. It must not wake the pod itself.
        freed = self.roll_back(binding)
        if freed and not status.is_rejected:
            self.queue.move_all(ASSIGNED_POD_DELETE, pod)
        self.handle_failure(binding.framework, binding.entry, attempt)
        if freed and status.is_rejected:
            self.queue.move_all(ASSIGNED_POD_DELETE, pod, only=lambda other: other.uid != pod.uid)

    def handle_failure(self, framework: Framework, entry: QueuedPodInfo, attempt: Attempt) -> None:
        rejections = [each for each in attempt.rejections if each.plugin]
        entry.unschedulable_plugins = tuple(
            sorted({each.plugin for each in rejections if each.code is not Code.PENDING})
        )
        entry.pending_plugins = tuple(
            sorted({each.plugin for each in rejections if each.code is Code.PENDING})
        )
        latest = framework.handle.informers.get(Pod, attempt.pod.key)
        if latest is None or latest.uid != attempt.pod.uid or latest.node_name:
            self.queue.done(entry)
            return
        self.nominate_and_requeue(entry, latest, attempt.nominated)
        nomination = {} if attempt.nominated is None else {"nominated_node_name": attempt.nominated}
        with suppress(ApiError):
            framework.handle.api.patch(latest, message=attempt.message, **nomination)

    def nominate_and_requeue(self, entry: QueuedPodInfo, latest: Pod, nominated: str | None) -> None:
        """The nomination is kept in memory first: the next cycle cannot wait for the API server's echo.

        Requeuing comes last, because it hands the entry over. v1.34 reads the entry afterwards, in a race.
        """
        entry.pod = latest
        self.queue.nominator.add(latest, nominated)
        self.queue.requeue(entry)
