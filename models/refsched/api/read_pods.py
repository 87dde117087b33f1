"""Reads a pod, with the API server's defaults."""

from __future__ import annotations

from typing import Any

from refsched.api.fields import Field, suggestion
from refsched.api.objects import ANY_ADDRESS, DEFAULT_SCHEDULER, Container, HostPort, Pod, Toleration
from refsched.api.read_selectors import read_node_affinity, read_pod_affinity, read_spread_constraints
from refsched.api.resources import CPU, MEMORY, STORAGE, is_scalar, peak_requests

EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
PREEMPTION_POLICIES = ("PreemptLowerPriority", "Never")
UNMODELLED_VOLUMES = ("awsElasticBlockStore", "ephemeral", "gcePersistentDisk", "iscsi", "rbd")
_TOLERATED_BY_DEFAULT = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_SPEC_FIELDS = (
    *("affinity", "containers", "hostNetwork", "initContainers", "nodeName", "nodeSelector", "overhead"),
    *("preemptionPolicy", "priority", "priorityClassName", "resourceClaims", "resources", "schedulerName"),
    *("schedulingGates", "tolerations", "topologySpreadConstraints", "volumes"),
)


def read_metadata(field: Field, namespaced: bool = True) -> dict[str, Any]:
    metadata = field["metadata"].spelt("name", "namespace", "labels")
    return {
        "name": metadata["name"].required().text(),
        "namespace": metadata["namespace"].text("default") if namespaced else "",
        "labels": metadata["labels"].text_map(),
        "annotations": metadata["annotations"].text_map(),
        "creation_timestamp": metadata["creationTimestamp"].timestamp(),
        "deletion_timestamp": metadata["deletionTimestamp"].timestamp(),
    }


def _resource_list(field: Field) -> dict[str, int]:
    standard = (CPU, MEMORY, STORAGE)
    for name in field.mapping():
        if name not in standard and not is_scalar(name):
            hint = suggestion(name, standard) or "; an extended one has a domain, like example.com/gpu"
            raise field[name].error(f"unknown resource{hint}")
    return field.quantities()


def _requests_and_limits(field: Field) -> tuple[dict[str, int], dict[str, int]]:
    field.only("requests", "limits", "claims")
    return _resource_list(field["requests"]), _resource_list(field["limits"])


def _container(field: Field, host_network: bool, is_init: bool) -> Container:
    field.spelt("image", "ports", "resources", "restartPolicy")
    requests, limits = _requests_and_limits(field["resources"])
    ports = []
    for port in field["ports"]:
        port.only("name", "containerPort", "hostPort", "hostIP", "protocol")
        number = port["hostPort"].integer(0, 0, 65535)
        if not number and host_network:
            number = port["containerPort"].integer(0, 0, 65535)
        if number:
            protocol = port["protocol"].choice("TCP", "UDP", "SCTP", default="TCP")
            ports.append(HostPort(number, protocol, port["hostIP"].text(ANY_ADDRESS)))
    is_sidecar = is_init and field["restartPolicy"].text() == "Always"
    return Container(field["image"].text(), {**limits, **requests}, tuple(ports), is_sidecar)


def _pod_level_requests(
    field: Field, containers: tuple[Container, ...], init_containers: tuple[Container, ...]
) -> dict[str, int]:
    requests, limits = _requests_and_limits(field)
    for kind, names in (("requests", requests), ("limits", limits)):
        for name in names:
            if name not in (CPU, MEMORY) and not name.startswith("hugepages-"):
                raise field[kind][name].error("only cpu, memory and hugepages can be set for a whole pod")
    if not limits:
        return requests
    summed = peak_requests(
        [each.requests for each in containers], [(each.requests, each.is_sidecar) for each in init_containers]
    )
    return {**limits, **{name: summed[name] for name in (CPU, MEMORY) if name in summed}, **requests}


def _tolerations(field: Field) -> tuple[Toleration, ...]:
    tolerations = []
    for each in field:
        each.only("key", "operator", "value", "effect", "tolerationSeconds")
        key, value = each["key"].text(), each["value"].text()
        operator = each["operator"].choice("Equal", "Exists", default="Equal")
        if not key and operator != "Exists":
            raise each["operator"].error("must be Exists when there is no key")
        if value and operator == "Exists":
            raise each["value"].error("must be empty with the operator Exists")
        tolerations.append(Toleration(key, operator, value, each["effect"].choice(*EFFECTS, default="")))
    for key in _TOLERATED_BY_DEFAULT:
        if not any(each.key in ("", key) and each.effect in ("", "NoExecute") for each in tolerations):
            tolerations.append(Toleration(key, "Exists", effect="NoExecute"))
    return tuple(tolerations)


def _unmodelled(spec: Field) -> tuple[str, ...]:
    volumes = (
        f"spec.volumes[{index}].{source}"
        for index, volume in enumerate(spec["volumes"])
        for source in UNMODELLED_VOLUMES
        if volume[source]
    )
    return (*volumes, *(["spec.resourceClaims"] if list(spec["resourceClaims"]) else []))


def _controller(metadata: Field) -> tuple[str, str] | None:
    for owner in metadata["ownerReferences"]:
        if owner["controller"].flag():
            return owner["kind"].text(), owner["name"].text()
    return None


def read_pod(field: Field) -> Pod:
    """Priority classes are applied later, once every file has been read."""
    metadata, status = read_metadata(field), field["status"]
    spec = field["spec"].required().spelt(*_SPEC_FIELDS)
    namespace, labels = metadata["namespace"], metadata["labels"]
    host_network = spec["hostNetwork"].flag()
    containers = tuple(_container(each, host_network, False) for each in spec["containers"].required())
    init_containers = tuple(_container(each, host_network, True) for each in spec["initContainers"])
    affinity = spec["affinity"].only("nodeAffinity", "podAffinity", "podAntiAffinity")
    claims = (volume["persistentVolumeClaim"] for volume in spec["volumes"])
    return Pod(
        **metadata,
        controller=_controller(field["metadata"]),
        containers=containers,
        init_containers=init_containers,
        pod_level_requests=_pod_level_requests(spec["resources"], containers, init_containers),
        overhead=_resource_list(spec["overhead"]),
        node_name=spec["nodeName"].text(),
        scheduler_name=spec["schedulerName"].text(DEFAULT_SCHEDULER),
        priority=spec["priority"].integer(),
        preemption_policy=spec["preemptionPolicy"].choice(
            *PREEMPTION_POLICIES, default=PREEMPTION_POLICIES[0]
        ),
        scheduling_gates=tuple(gate["name"].required().text() for gate in spec["schedulingGates"]),
        node_selector=spec["nodeSelector"].text_map(),
        node_affinity=read_node_affinity(affinity["nodeAffinity"]),
        pod_affinity=read_pod_affinity(affinity["podAffinity"], namespace, labels),
        pod_anti_affinity=read_pod_affinity(affinity["podAntiAffinity"], namespace, labels),
        tolerations=_tolerations(spec["tolerations"]),
        spread_constraints=read_spread_constraints(spec["topologySpreadConstraints"], labels),
        volume_claims=tuple(claim["claimName"].required().text() for claim in claims if claim),
        unmodelled=_unmodelled(spec),
        start_time=status["startTime"].timestamp(),
        nominated_node_name=status["nominatedNodeName"].text(),
        preempted=any(
            (each["type"].value, each["status"].value, each["reason"].value)
            == ("DisruptionTarget", "True", "PreemptionByScheduler")
            for each in status["conditions"]
        ),
    )
