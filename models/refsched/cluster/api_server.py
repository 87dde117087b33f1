"""An in-memory API server with watches, into which delays and failures can be injected."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from racecheck import Atomic, UsageError
from refsched.api.objects import ApiObject, Pod
from refsched.cluster.clock import Clock
from refsched.cluster.tasks import park

T = TypeVar("T", bound=ApiObject)
VERBS = ("create", "update", "patch", "delete", "bind")


class ApiError(Exception):
    """The API server refused a request."""


class NotFoundError(ApiError):
    """The object does not exist."""


@dataclass(frozen=True)
class Change:
    """`old` is None for an addition, and `new` for a deletion."""

    old: Any
    new: Any

    @property
    def subject(self) -> ApiObject:
        return cast(ApiObject, self.new or self.old)


Watcher = Callable[[Change, float | None], None]


@dataclass
class _Fault:
    verb: str
    key: str | None
    times: int | None
    seconds: float = 0.0
    message: str | None = None


class ApiServer:
    """Holds a cluster's objects. A key is `namespace/name`, or a bare name outside namespaces.

    With `graceful_deletion`, deleting a bound pod only marks it as terminating, until `delete` is called
    with `force`, as a kubelet would.
    """

    def __init__(
        self,
        objects: Iterable[ApiObject] = (),
        *,
        clock: Clock | None = None,
        graceful_deletion: bool = False,
    ) -> None:
        self.clock = clock or Clock()
        self._graceful_deletion = graceful_deletion
        self._lock = threading.Lock()
        self._objects: dict[tuple[str, str], ApiObject] = {}
        self._revision = 0
        self._held = threading.Condition()
        self._hurry = Atomic(0)
        self._watchers: list[Watcher] = []
        self._faults: list[_Fault] = []
        self._requests: list[tuple[str, str, str]] = []
        for each in objects:
            self._create(each)

    def get(self, kind: type[T], key: str) -> T | None:
        with self._lock:
            return cast("T | None", self._objects.get((kind.kind, key)))

    def all(self, kind: type[T]) -> list[T]:
        """In order of creation."""
        with self._lock:
            return [each for each in self._objects.values() if isinstance(each, kind)]

    def requests(self) -> list[tuple[str, str, str]]:
        """The verb, kind and key of each write that was asked for, refused ones too."""
        with self._lock:
            return list(self._requests)

    def create(self, new: T) -> T:
        self._admit("create", new)
        with self._lock:
            return self._create(new)

    def update(self, new: T) -> T:
        """Replaces the object. A `resource_version` other than 0 must be the current one."""
        self._admit("update", new)
        with self._lock:
            old = self._current(new)
            if new.resource_version not in (0, old.resource_version):
                raise ApiError(f"{new.kind} {new.key} has been modified; get it again, or use patch")
            return self._store(old, new, uid=old.uid, creation_timestamp=old.creation_timestamp)

    def patch(self, target: T, **fields: Any) -> T:
        """Sets fields of the object's current version."""
        self._admit("patch", target)
        with self._lock:
            old = self._current(target)
            if all(getattr(old, name) == value for name, value in fields.items()):
                return old
            return self._store(old, old, **fields)

    def delete(self, target: ApiObject, *, force: bool = False) -> None:
        self._admit("delete", target)
        with self._lock:
            old = self._current(target)
            if force or not (self._graceful_deletion and isinstance(old, Pod) and old.node_name):
                del self._objects[old.kind, old.key]
                self._announce(Change(old, None))
            elif old.deletion_timestamp is None:
                self._store(old, old, deletion_timestamp=self.clock.now())

    def bind(self, pod: Pod, node_name: str) -> Pod:
        self._admit("bind", pod)
        with self._lock:
            old = self._current(pod)
            if old.node_name:
                raise ApiError(f'pod {pod.name} is already assigned to node "{old.node_name}"')
            if old.deletion_timestamp is not None:
                raise ApiError(f"pod {pod.name} is being deleted, cannot be assigned to a host")
            if old.scheduling_gates:
                raise ApiError(f"pod {pod.name} has non-empty .spec.schedulingGates")
            now = self.clock.now()
            return self._store(
                old, old, node_name=node_name, nominated_node_name="", message=None, start_time=now
            )

    def fail(
        self, verb: str, key: str | None = None, *, times: int | None = 1, message: str = "injected failure"
    ) -> None:
        """Refuses the next `times` requests (None: all) with this verb, for one object or any."""
        self._inject(_Fault(verb, key, times, message=message), VERBS)

    def delay(self, verb: str, seconds: float, key: str | None = None, *, times: int | None = 1) -> None:
        """Holds requests back. The verb `watch` holds back an event, and so those behind it."""
        self._inject(_Fault(verb, key, times, seconds=seconds), (*VERBS, "watch"))

    @contextmanager
    def without_delays(self) -> Iterator[None]:
        """Lets every request through at once, those that are being held too."""
        with self._held:
            self._hurry.add(1)
            self._held.notify_all()
        try:
            yield
        finally:
            self._hurry.add(-1)

    def watch(self, watcher: Watcher) -> list[ApiObject]:
        """Returns every object, and from then on tells `watcher` each change and when it is due."""
        with self._lock:
            self._watchers.append(watcher)
            return list(self._objects.values())

    def unwatch(self, watcher: Watcher) -> None:
        with self._lock:
            self._watchers = [each for each in self._watchers if each != watcher]

    def _inject(self, fault: _Fault, verbs: tuple[str, ...]) -> None:
        if fault.verb not in verbs:
            raise UsageError(f"unknown verb {fault.verb!r}; the verbs are {', '.join(verbs)}")
        with self._lock:
            self._faults.append(fault)

    def _take_fault(self, verb: str, key: str) -> _Fault | None:
        for fault in self._faults:
            if fault.verb == verb and fault.key in (None, key) and fault.times != 0:
                if fault.times is not None:
                    fault.times -= 1
                return fault
        return None

    def _admit(self, verb: str, target: ApiObject) -> None:
        with self._lock:
            self._requests.append((verb, target.kind, target.key))
            fault = self._take_fault(verb, target.key)
        if fault and fault.message is not None:
            raise ApiError(fault.message)
        if fault:
            self._hold(self.clock.now() + fault.seconds)

    def _hold(self, deadline: float) -> None:
        def is_held() -> bool:
            return not self._hurry.load() and self.clock.now() < deadline

        park(is_held)
        with self._held:
            while is_held():
                self.clock.wait_until(self._held, deadline)

    def _current(self, target: T) -> T:
        found = self._objects.get((target.kind, target.key))
        # An object that came from this server means that very object, not a later one of the same name.
        if found is None or (target.resource_version and target.uid != found.uid):
            raise NotFoundError(f'{target.kind.lower()}s "{target.name}" not found')
        return cast(T, found)

    def _create(self, new: T) -> T:
        if not isinstance(new, ApiObject):
            raise UsageError(f"{new!r} is not a Kubernetes object; use make_pod, make_node or load_manifests")
        if (new.kind, new.key) in self._objects:
            raise ApiError(f'{new.kind.lower()}s "{new.name}" already exists')
        created = self.clock.now() if new.creation_timestamp is None else new.creation_timestamp
        return self._store(None, new, uid=f"{new.key}#{self._revision + 1}", creation_timestamp=created)

    def _store(self, old: T | None, base: T, **fields: Any) -> T:
        self._revision += 1
        new = replace(base, **fields, resource_version=self._revision)
        self._objects[new.kind, new.key] = new
        self._announce(Change(old, new))
        return new

    def _announce(self, change: Change) -> None:
        fault = self._take_fault("watch", change.subject.key)
        for watcher in self._watchers:
            watcher(change, self.clock.now() + fault.seconds if fault else None)
