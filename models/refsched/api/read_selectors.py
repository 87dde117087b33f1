"""Reads selectors, affinities and spread constraints."""

from __future__ import annotations

from refsched.api.fields import Field
from refsched.api.labels import (
    NOTHING,
    AffinityTerm,
    Labels,
    NodeAffinity,
    NodeSelectorTerm,
    PodAffinity,
    Requirement,
    Selector,
)
from refsched.api.objects import SpreadConstraint

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_LABEL_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist")


def _requirement(field: Field, *operators: str) -> Requirement:
    field.only("key", "operator", "values")
    operator, values = field["operator"].choice(*operators), field["values"].texts()
    if operator in ("In", "NotIn") and not values:
        raise field["values"].error(f"is required with the operator {operator}")
    if operator in ("Exists", "DoesNotExist") and values:
        raise field["values"].error(f"must be empty with the operator {operator}")
    if operator in ("Gt", "Lt") and len(values) != 1:
        raise field["values"].error(f"must hold one value with the operator {operator}")
    return Requirement(field["key"].qualified_name(), operator, values)


def read_selector(field: Field) -> Selector:
    if not field:
        return NOTHING
    field.only("matchLabels", "matchExpressions")
    expressions = (_requirement(each, *_LABEL_OPERATORS) for each in field["matchExpressions"])
    return Selector((*Selector.of(field["matchLabels"].text_map()).requirements, *expressions))


def _selector_with_label_keys(term: Field, labels: Labels) -> Selector:
    selector = read_selector(term["labelSelector"])
    merged = (
        Requirement(key, operator, (labels[key],))
        for name, operator in (("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn"))
        for key in term[name].texts()
        if key in labels
    )
    return Selector((*selector.requirements, *merged))


def _node_term(field: Field) -> NodeSelectorTerm:
    field.only("matchExpressions", "matchFields")
    for each in field["matchFields"]:
        each["key"].choice("metadata.name")
        if len(each["values"].texts()) != 1:
            raise each["values"].error("must hold exactly one node name")
    labels = tuple(_requirement(each, *_LABEL_OPERATORS, "Gt", "Lt") for each in field["matchExpressions"])
    names = tuple(_requirement(each, "In", "NotIn") for each in field["matchFields"])
    return NodeSelectorTerm(Selector(labels), names)


def read_node_selector(field: Field, may_be_empty: bool = False) -> tuple[NodeSelectorTerm, ...] | None:
    if not field:
        return None
    terms = field.only("nodeSelectorTerms")["nodeSelectorTerms"]
    return tuple(map(_node_term, terms if may_be_empty else terms.required()))


def _weight(field: Field, term: str, checked: bool = True) -> int:
    weight = field.only("weight", term)["weight"]
    return weight.required().integer(low=1, high=100) if checked else weight.integer(low=0)


def read_node_affinity(field: Field, of_pod: bool = True) -> NodeAffinity:
    """A pod's passes the API server, which is stricter than the scheduler is with a profile's."""
    field.only(REQUIRED, PREFERRED)
    return NodeAffinity(
        read_node_selector(field[REQUIRED], may_be_empty=not of_pod),
        tuple(
            (_weight(each, "preference", of_pod), _node_term(each["preference"])) for each in field[PREFERRED]
        ),
    )


def read_pod_affinity(field: Field, namespace: str, labels: Labels) -> PodAffinity:
    """`namespace` and `labels` are the owner's."""

    def term(field: Field, weight: int = 0) -> AffinityTerm:
        field.only(
            "labelSelector",
            "namespaces",
            "topologyKey",
            "namespaceSelector",
            "matchLabelKeys",
            "mismatchLabelKeys",
        )
        by_label = read_selector(field["namespaceSelector"]) if field["namespaceSelector"] else None
        namespaces = field["namespaces"].texts() or ((namespace,) if by_label is None else ())
        selector = _selector_with_label_keys(field, labels)
        return AffinityTerm(field["topologyKey"].required().text(), selector, namespaces, by_label, weight)

    field.only(REQUIRED, PREFERRED)
    return PodAffinity(
        tuple(map(term, field[REQUIRED])),
        tuple(term(each["podAffinityTerm"], _weight(each, "podAffinityTerm")) for each in field[PREFERRED]),
    )


def read_spread_constraints(field: Field, labels: Labels) -> tuple[SpreadConstraint, ...]:
    constraints: dict[tuple[str, str], SpreadConstraint] = {}
    for each in field:
        each.only(
            "maxSkew",
            "topologyKey",
            "whenUnsatisfiable",
            "labelSelector",
            "minDomains",
            "nodeAffinityPolicy",
            "nodeTaintsPolicy",
            "matchLabelKeys",
        )
        key = each["topologyKey"].qualified_name()
        action = each["whenUnsatisfiable"].choice("DoNotSchedule", "ScheduleAnyway")
        if (key, action) in constraints:
            raise each.error(f"repeats the topologyKey {key} with {action}")
        if each["minDomains"] and action != "DoNotSchedule":
            raise each["minDomains"].error("needs whenUnsatisfiable: DoNotSchedule")
        constraints[key, action] = SpreadConstraint(
            each["maxSkew"].required().integer(low=1),
            key,
            action,
            _selector_with_label_keys(each, labels),
            each["minDomains"].integer(1, low=1),
            each["nodeAffinityPolicy"].choice("Honor", "Ignore", default="Honor") == "Honor",
            each["nodeTaintsPolicy"].choice("Honor", "Ignore", default="Ignore") == "Honor",
        )
    return tuple(constraints.values())
