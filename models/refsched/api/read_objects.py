"""Reads every kind but pods."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from refsched.api import objects
from refsched.api.fields import Field
from refsched.api.labels import NodeAffinity, NodeSelectorTerm, Requirement, Selector
from refsched.api.quantity import whole_units
from refsched.api.read_pods import EFFECTS, read_metadata, read_pod
from refsched.api.read_selectors import read_node_selector, read_selector
from refsched.api.resources import counted

NAMESPACE_NAME_LABEL = "kubernetes.io/metadata.name"


def _taint(field: Field) -> objects.Taint:
    field.only("key", "value", "effect", "timeAdded")
    return objects.Taint(
        field["key"].required().text(), field["value"].text(), field["effect"].choice(*EFFECTS)
    )


def _node(field: Field) -> objects.Node:
    spec = field["spec"].spelt("taints", "unschedulable")
    status = field["status"].spelt("allocatable", "capacity", "images")
    return objects.Node(
        **read_metadata(field, namespaced=False),
        allocatable=counted((status["allocatable"] or status["capacity"]).quantities()),
        unschedulable=spec["unschedulable"].flag(),
        taints=tuple(map(_taint, spec["taints"])),
        images={
            name: image["sizeBytes"].integer(0, 0, 2**63 - 1)
            for image in status["images"]
            for name in image["names"].texts()
        },
    )


def _namespace(field: Field) -> objects.Namespace:
    metadata = read_metadata(field, namespaced=False)
    metadata["labels"][NAMESPACE_NAME_LABEL] = metadata["name"]
    return objects.Namespace(**metadata)


def _pod_group(field: Field) -> objects.PodGroup:
    spec = field["spec"].spelt("minMember", "minResources", "scheduleTimeoutSeconds")
    timeout = spec["scheduleTimeoutSeconds"]
    return objects.PodGroup(
        **read_metadata(field),
        min_member=spec["minMember"].integer(low=0),
        min_resources=counted(spec["minResources"].quantities()),
        schedule_timeout_seconds=timeout.integer(low=0) if timeout else None,
    )


def _budget(field: Field) -> objects.PodDisruptionBudget:
    return objects.PodDisruptionBudget(
        **read_metadata(field),
        selector=read_selector(field["spec"]["selector"]),
        disruptions_allowed=field["status"]["disruptionsAllowed"].integer(low=0),
        disrupted_pods=tuple(field["status"]["disruptedPods"].mapping()),
    )


def _selecting(kind: type[objects.PodSelecting], plain: bool) -> Callable[[Field], objects.ApiObject]:
    def read(field: Field) -> objects.ApiObject:
        selector = field["spec"]["selector"]
        return kind(
            **read_metadata(field),
            selector=Selector.of(selector.text_map()) if plain else read_selector(selector.required()),
        )

    return read


def _storage_class(field: Field) -> objects.StorageClass:
    def topology(term: Field) -> NodeSelectorTerm:
        each_label = term["matchLabelExpressions"]
        return NodeSelectorTerm(
            Selector(
                tuple(Requirement(each["key"].text(), "In", each["values"].texts()) for each in each_label)
            )
        )

    mode = field["volumeBindingMode"].choice("Immediate", "WaitForFirstConsumer", default="Immediate")
    return objects.StorageClass(
        **read_metadata(field, namespaced=False),
        provisioner=field["provisioner"].required().text(),
        waits_for_consumer=mode == "WaitForFirstConsumer",
        allowed_topologies=NodeAffinity(tuple(map(topology, field["allowedTopologies"])) or None),
    )


def _volume(field: Field) -> objects.PersistentVolume:
    spec, claim = field["spec"], field["spec"]["claimRef"]
    return objects.PersistentVolume(
        **read_metadata(field, namespaced=False),
        capacity=whole_units(spec["capacity"]["storage"].quantity()),
        storage_class=spec["storageClassName"].text(),
        access_modes=spec["accessModes"].texts(),
        volume_mode=spec["volumeMode"].text("Filesystem"),
        node_affinity=NodeAffinity(read_node_selector(spec["nodeAffinity"].only("required")["required"])),
        claim=f"{claim['namespace'].text('default')}/{claim['name'].text()}" if claim else "",
        phase=field["status"]["phase"].text("Available"),
    )


def _claim(field: Field) -> objects.PersistentVolumeClaim:
    metadata, spec = read_metadata(field), field["spec"]
    return objects.PersistentVolumeClaim(
        **metadata,
        request=whole_units(spec["resources"]["requests"]["storage"].quantity()),
        storage_class=spec["storageClassName"].text(),
        access_modes=spec["accessModes"].texts(),
        volume_mode=spec["volumeMode"].text("Filesystem"),
        selector=read_selector(spec["selector"]) if spec["selector"] else Selector(),
        volume_name=spec["volumeName"].text(),
        selected_node=metadata["annotations"].get("volume.kubernetes.io/selected-node", ""),
        phase=field["status"]["phase"].text("Pending"),
    )


# By API group and kind: other groups have their own Node, Service and PodGroup.
READERS: Mapping[tuple[str, str], Callable[[Field], objects.ApiObject]] = {
    ("", "Pod"): read_pod,
    ("", "Node"): _node,
    ("", "Namespace"): _namespace,
    ("", "Service"): _selecting(objects.Service, plain=True),
    ("", "ReplicationController"): _selecting(objects.ReplicationController, plain=True),
    ("", "PersistentVolume"): _volume,
    ("", "PersistentVolumeClaim"): _claim,
    ("apps", "ReplicaSet"): _selecting(objects.ReplicaSet, plain=False),
    ("apps", "StatefulSet"): _selecting(objects.StatefulSet, plain=False),
    ("policy", "PodDisruptionBudget"): _budget,
    ("storage.k8s.io", "StorageClass"): _storage_class,
    ("scheduling.x-k8s.io", "PodGroup"): _pod_group,
}
