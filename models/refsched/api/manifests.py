"""Reads a cluster from manifests, and does what the API server's admission would do with them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from os import PathLike

from refsched.api.documents import Source, printable, read_sources
from refsched.api.fields import Field, suggestion
from refsched.api.objects import (
    ApiObject,
    Namespace,
    Node,
    PersistentVolumeClaim,
    Pod,
    PodDisruptionBudget,
    StorageClass,
)
from refsched.api.read_objects import NAMESPACE_NAME_LABEL, READERS
from refsched.api.read_pods import PREEMPTION_POLICIES

_PRIORITY_CLASS = ("scheduling.k8s.io", "PriorityClass")
_GROUPS = {kind: group for group, kind in (*READERS, _PRIORITY_CLASS)}
_DEFAULT_STORAGE_CLASS = "storageclass.kubernetes.io/is-default-class"
_ADVICE = {
    **dict.fromkeys(
        ("Deployment", "DaemonSet", "Job", "CronJob"), ": no controller runs, so it makes no pods"
    ),
    "KubeSchedulerConfiguration": ": it counts only when given with --config",
    "ConfigMap": ": a scheduler's configuration in one counts only when given with --config",
}


@dataclass(frozen=True)
class Manifests:
    """Iterating gives the objects. `notes` says what was left out."""

    objects: tuple[ApiObject, ...]
    notes: tuple[str, ...]

    def __iter__(self) -> Iterator[ApiObject]:
        return iter(self.objects)


@dataclass(frozen=True)
class _PriorityClass:
    value: int
    policy: str = PREEMPTION_POLICIES[0]
    is_default: bool = False


class _Reader:
    def __init__(self) -> None:
        self._objects: dict[tuple[str, str], ApiObject] = {}
        self._classes = {
            "system-cluster-critical": _PriorityClass(2_000_000_000),
            "system-node-critical": _PriorityClass(2_000_001_000),
        }
        self._without_priority: dict[str, tuple[Field, bool]] = {}
        self._without_storage_class: list[str] = []
        self._without_pod_room: dict[str, None] = {}
        self._skipped: Counter[str] = Counter()
        self._notes: list[str] = []

    def read(self, field: Field, implied_kind: str = "") -> None:
        if not field:
            return
        if isinstance(field.value, list):
            for item in field:
                self.read_object(item, implied_kind)
        else:
            self.read_object(field, implied_kind)

    def read_object(self, field: Field, implied_kind: str) -> None:
        if not isinstance(field.value, dict):
            hint = (
                "; replace its no-break spaces with plain ones" if "\xa0" in str(field.value)[:1000] else ""
            )
            raise field.invalid(f"is not a Kubernetes object{hint}")
        kind = field["kind"].text(implied_kind) or field["kind"].required().text()
        if kind.endswith("List") and "items" in field.value:
            # The API server leaves the kind out of the items of a PodList.
            for item in field["items"]:
                self.read_object(item, kind.removesuffix("List"))
            return
        version = field["apiVersion"].text()
        group = version.rpartition("/")[0] if version else _GROUPS.get(kind, "")
        if (group, kind) == _PRIORITY_CLASS:
            self._classes[field["metadata"]["name"].required().text()] = _PriorityClass(
                field["value"].integer(),
                field["preemptionPolicy"].choice(*PREEMPTION_POLICIES, default=PREEMPTION_POLICIES[0]),
                field["globalDefault"].flag(),
            )
        elif (group, kind) not in READERS:
            if not group and kind not in _GROUPS and (hint := suggestion(kind, _GROUPS, cutoff=0.85)):
                raise field["kind"].invalid(f"is not a kind{hint}")
            self._skipped[f"{kind} of {version}" if kind in _GROUPS else kind] += 1
        elif kind == "Pod" and field["status"]["phase"].text() in ("Succeeded", "Failed"):
            self._skipped["finished Pod"] += 1
        else:
            self._keep(READERS[group, kind](self._named(field)), field)

    def _named(self, field: Field) -> Field:
        metadata = field["metadata"]
        if metadata["name"] or not metadata["generateName"]:
            return field
        name = f"{metadata['generateName'].text()}{len(self._objects)}"
        return replace(field, value={**field.value, "metadata": {**metadata.value, "name": name}})

    def _keep(self, found: ApiObject, field: Field) -> None:
        if self._objects.setdefault((found.kind, found.key), found) != found:
            raise field["metadata"]["name"].error(f"{found.kind} {found.key} is defined twice, differently")
        spec = field["spec"]
        if isinstance(found, Pod) and not spec["priority"]:
            self._without_priority[found.key] = spec["priorityClassName"], bool(spec["preemptionPolicy"])
        elif isinstance(found, PersistentVolumeClaim) and not spec["storageClassName"]:
            self._without_storage_class.append(found.key)
        elif isinstance(found, Node) and not any(
            field["status"][each]["pods"] for each in ("allocatable", "capacity")
        ):
            self._without_pod_room[found.name] = None
        elif isinstance(found, PodDisruptionBudget) and not field["status"]["disruptionsAllowed"]:
            self._notes.append(
                f"PodDisruptionBudget {found.key} has no status.disruptionsAllowed: taken as 0"
            )

    def _apply_priority_classes(self) -> None:
        defaults = (each for each in self._classes.values() if each.is_default)
        default = min(defaults, key=lambda each: each.value, default=None)
        for key, (field, has_policy) in self._without_priority.items():
            name, pod = field.text(), self._objects["Pod", key]
            if name and name not in self._classes:
                hint = suggestion(name, self._classes) or "; add it, or set spec.priority"
                raise field.invalid(f"names no PriorityClass in the input{hint}")
            if (found := self._classes.get(name, default)) and isinstance(pod, Pod):
                policy = pod.preemption_policy if has_policy else found.policy
                self._objects["Pod", key] = replace(pod, priority=found.value, preemption_policy=policy)

    def _apply_default_storage_class(self) -> None:
        defaults = [
            each.name
            for each in self._objects.values()
            if isinstance(each, StorageClass) and each.annotations.get(_DEFAULT_STORAGE_CLASS) == "true"
        ]
        for key in self._without_storage_class if defaults else ():
            claim = self._objects[PersistentVolumeClaim.kind, key]
            if isinstance(claim, PersistentVolumeClaim):
                self._objects[claim.kind, key] = replace(claim, storage_class=defaults[-1])

    def finish(self) -> Manifests:
        self._apply_priority_classes()
        self._apply_default_storage_class()
        for name in dict.fromkeys(each.namespace for each in self._objects.values() if isinstance(each, Pod)):
            implied = Namespace(name=name, labels={NAMESPACE_NAME_LABEL: name})
            self._objects.setdefault((Namespace.kind, name), implied)
        if names := list(self._without_pod_room):
            others = f" and {len(names) - 1} more" if names[1:] else ""
            self._notes.append(f"no pod fits Node {names[0]}{others}: status.allocatable.pods is missing")
        skipped = [f"skipped {count} {kind}{_ADVICE.get(kind, '')}" for kind, count in self._skipped.items()]
        return Manifests(tuple(self._objects.values()), tuple(map(printable, skipped + self._notes)))


def _read(sources: Iterable[Source]) -> Manifests:
    reader = _Reader()
    for source in sources:
        for index, document in enumerate(source.documents()):
            reader.read(Field(document, source, index))
    return reader.finish()


def load_manifests(*paths: str | PathLike[str]) -> Manifests:
    """Reads YAML or JSON files, folders of them, or standard input for `-`."""
    return _read(read_sources(paths))


def parse_manifests(text: str) -> Manifests:
    """Reads YAML or JSON text."""
    return _read([Source("<manifests>", text)])
