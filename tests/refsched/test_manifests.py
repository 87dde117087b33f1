"""Manifests as people have them."""

import json

import pytest
import yaml

from racecheck import UsageError
from refsched import Node, Pod, load_manifests, parse_manifests
from refsched.api import documents
from refsched.api.quantity import parse_quantity

CLEAN = """\
apiVersion: v1
kind: Node
metadata:
  name: a
status:
  capacity: {cpu: 2, memory: 1Gi, pods: 110}
---
apiVersion: v1
kind: Pod
metadata:
  name: p
  labels:
    app: café
spec:
  containers:
  - name: main
    resources:
      limits:
        cpu: 500m
"""
OBJECTS = list(yaml.safe_load_all(CLEAN))
MANAGED = [{"manager": "kubectl", "fieldsV1": {"f:spec": {'k:{"name":"main"}': {".": {}}}}}]
DUMPED = [
    {**each, "metadata": {**each["metadata"], "uid": "1", "managedFields": MANAGED}} for each in OBJECTS
]
FORMS = {
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "joined boms": CLEAN.replace("---\n", "---\n\ufeff").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "empty documents": f"---\n# nothing\n---\n{CLEAN}...\n---\n".encode(),
    "kubectl list": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": DUMPED}).encode(),
    "json list with tabs": json.dumps({"kind": "List", "items": DUMPED}, indent="\t").encode(),
    "json array": json.dumps(OBJECTS).encode(),
    "json stream": "\n".join(map(json.dumps, OBJECTS)).encode(),
    "typed lists": yaml.safe_dump_all(
        {"kind": f"{each['kind']}List", "items": [{**each, "kind": None}]} for each in OBJECTS
    ).encode(),
    "merge key": CLEAN.replace("cpu: 500m", "<<: {cpu: 9}\n        cpu: .5").encode(),
    "twice the same": f"{CLEAN}---\n{CLEAN}".encode(),
}


def pod_with(*others, **spec):
    pod = {"kind": "Pod", "metadata": {"name": "p"}, "spec": {"containers": [{"name": "main"}], **spec}}
    return next(each for each in parse_manifests(json.dumps([pod, *others])) if isinstance(each, Pod))


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_like_the_clean_file(tmp_path, form):
    (tmp_path / "cluster.yaml").write_bytes(FORMS[form])
    assert load_manifests(tmp_path / "cluster.yaml") == parse_manifests(CLEAN)


def test_a_folder_is_read_at_any_depth_without_its_hidden_parts(tmp_path):
    node, pod = CLEAN.split("---\n")
    for name, text in {"a.yml": node, "deep/b.YAML": pod, ".git/c.yaml": "[", "notes.txt": "["}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    assert load_manifests(tmp_path) == parse_manifests(CLEAN)


@pytest.mark.parametrize(
    ("text", "thousandths"),
    {
        "1": 1000,
        "+.5": 500,
        "5.": 5000,
        "250m": 250,
        "100500u": 101,
        "1n": 1,
        "5e-1": 500,
        "1E3": 10**6,
        "1E": 10**21,
        "2k": 2 * 10**6,
        "1.5Ki": 1536000,
        "0.1Gi": 107374182400,
    }.items(),
)
def test_quantities(text, thousandths):
    assert parse_quantity(text) == thousandths


def test_the_api_servers_defaults_apply():
    node, pod, namespace = parse_manifests(CLEAN)
    assert isinstance(node, Node)
    assert node.allocatable == {"cpu": 2000, "memory": 2**30, "pods": 110}
    assert (pod.key, pod.requests) == ("default/p", {"cpu": 500})
    assert namespace.labels == {"kubernetes.io/metadata.name": "default"}
    assert (
        pod_with(hostNetwork=True, containers=[{"ports": [{"containerPort": 80}]}]).host_ports[0].port == 80
    )


def test_priority_comes_from_the_class_the_default_class_or_the_dump():
    def priority_class(name, value, **more):
        return {"kind": "PriorityClass", "metadata": {"name": name}, "value": value, **more}

    classes = (
        priority_class("meek", 7, preemptionPolicy="Never"),
        priority_class("usual", 3, globalDefault=True),
    )
    meek = pod_with(*classes, priorityClassName="meek")
    assert (meek.priority, meek.preemption_policy) == (7, "Never")
    assert pod_with(*classes).priority == 3
    assert pod_with(priorityClassName="not dumped", priority=12).priority == 12
    assert pod_with(priorityClassName="system-node-critical").priority == 2_000_001_000


def test_what_is_left_out_is_noted():
    others = "---\nkind: Deployment\n---\napiVersion: longhorn.io/v1beta2\nkind: Node\n"
    manifests = parse_manifests(f"{CLEAN}status: {{phase: Succeeded}}\n{others}")
    assert [each.name for each in manifests] == ["a"]
    assert manifests.notes == (
        "skipped 1 finished Pod",
        "skipped 1 Deployment: no controller runs, so it makes no pods",
        "skipped 1 Node of longhorn.io/v1beta2",
    )


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("500m", "1GB", ":19: spec.containers[0].resources.limits.cpu: '1GB' is not a quantity"),
        ("500m", "-1", ":19: spec.containers[0].resources.limits.cpu: -1 must not be negative"),
        ("500m", "1e999", "does not fit in 64 bits"),
        (
            "cpu: 500m",
            "CPU: 1",
            ":19: spec.containers[0].resources.limits.CPU: unknown resource; did you mean cpu?",
        ),
        ("limits", "limit", ":18: spec.containers[0].resources.limit: unknown field; did you mean limits?"),
        (
            "spec:",
            "spec:\n  nodeselector: {}",
            ":15: spec.nodeselector: unknown field; did you mean nodeSelector?",
        ),
        ("spec:", "spec:\n  priorityClassName: x", ":15: spec.priorityClassName: 'x' names no PriorityClass"),
        ("café", "1.10", ":13: metadata.labels.app: 1.1 must be text; put it in quotes"),
        ("  name: p\n", "", ":10: metadata.name: is required"),
        ("kind: Pod", "kind: pod", ":9: kind: 'pod' is not a kind; did you mean Pod?"),
        ("---\n", "", ":7: the key 'apiVersion' is repeated; is a `---` missing"),
        ("  name: a", "\tname: a", "indent with spaces, not tabs"),
        ("apiVersion: v1\nkind: Node", "```yaml\nkind: Node", "remove the Markdown fence"),
        ("name: a", "name: [a", "not valid YAML or JSON"),
        ("name: a", "name: {{ .Values.name }}", ":4: a key must be text; is this a template"),
        ("app: café", '"\\e[2J": 1', "metadata.labels.\\x1b[2J"),
        ("spec:", "spec: &a\n  x: *a", ":15: the alias *a has no finished anchor"),
        (
            "500m\n",
            "500m\n---\nkind: Node\nmetadata: {name: a}",
            ":22: metadata.name: Node a is defined twice",
        ),
    ],
)
def test_a_bad_value_is_named_with_its_line(old, new, complaint):
    with pytest.raises(UsageError) as raised:
        parse_manifests(CLEAN.replace(old, new))
    assert complaint in str(raised.value)


def test_a_bad_value_in_json_has_its_line_too():
    text = json.dumps({"kind": "List", "items": OBJECTS}, indent=1).replace("500m", "lots")
    line = text[: text.index("lots")].count("\n") + 1
    with pytest.raises(UsageError, match=rf":{line}: items\[1\].spec"):
        parse_manifests(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- " * 100_000, "nest"),
        ('{"a":' * 100_000, "nest"),
        ("[" * 201 + "]" * 201, "nested more than 200"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30)),
            "aliases expand",
        ),
        ("NAME READY STATUS\nweb 1/1 Running", "is not a Kubernetes object"),
        ("a: \0", "not YAML or JSON text"),
    ],
    ids=["deep yaml", "deep json", "just too deep", "alias bomb", "table", "nul"],
)
def test_what_is_no_manifest_is_refused(text, cause):
    with pytest.raises(UsageError, match=cause):
        parse_manifests(text)


def test_files_that_cannot_be_read_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_BYTES", 100)
    (tmp_path / "large.yaml").write_text("#" * 101)
    (tmp_path / "latin.yaml").write_bytes(b"a: b\nc: caf\xe9\n")
    (tmp_path / "empty").mkdir()
    causes = {
        "large.yaml": "larger than",
        "latin.yaml": ":2: not UTF-8",
        "empty": "has no",
        "gone": "No such file",
    }
    for name, cause in causes.items():
        with pytest.raises(UsageError, match=cause):
            load_manifests(tmp_path / name)
