"""The folder states the verdict: `harmful` is an error, `benign` a warning, `clean` silence.

A finding must point at lines marked `# race`. The cases and their marks are model-labelled.
"""

import ast
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import pytest

CASES = Path(__file__).with_name("cases")
KIND_BY_FILE = {
    "test_lost_update": "lost-update",
    "test_check_then_act": "check-then-act",
    "test_mutated_while_iterating": "mutated-while-iterating",
}


def cases(folder):
    return [
        pytest.param(path, node.name, id=f"{path.stem}::{node.name}")
        for path in sorted((CASES / folder).glob("test_*.py"))
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
    ]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each test function: the failure and the findings of each of its parameters."""
    scratch = tmp_path_factory.mktemp("cases")
    (scratch / "pytest.ini").touch()
    report, junit = scratch / "report.json", scratch / "junit.xml"
    command = [sys.executable, "-m", "pytest", "-q", "-c", scratch / "pytest.ini", "--rootdir", CASES]
    command += [
        "--confcutdir",
        CASES,
        "-p",
        "no:cacheprovider",
        "--race",
        f"--race-report={report}",
        f"--junitxml={junit}",
    ]
    done = subprocess.run(command, cwd=CASES, env=os.environ, capture_output=True, text=True, check=False)
    assert report.exists(), done.stdout + done.stderr
    findings = defaultdict(list)
    for finding in json.loads(report.read_text())["findings"]:
        assert finding["test"], finding
        file, _, name = finding["test"].partition("::")
        findings[Path(file).stem, name].append(finding)
    found = defaultdict(dict)
    for test in ElementTree.parse(junit).iter("testcase"):
        module, name = test.attrib["classname"].rpartition(".")[2], test.attrib["name"]
        failure = " ".join(part.get("message", part.tag) for part in test)
        found[module, name.partition("[")[0]][name] = failure, findings[module, name]
    return found


def on_marked_lines(finding, path):
    marks = {number for number, line in enumerate(path.read_text().splitlines(), 1) if "# race" in line}
    places = [(Path(access["file"]).name, access["line"]) for access in finding["accesses"]]
    return len(places) >= 2 and all(file == path.name and line in marks for file, line in places)


def outline(findings):
    return [
        (each["kind"], each["severity"], each["location"], [a["line"] for a in each["accesses"]])
        for each in findings
    ]


@pytest.mark.parametrize(("path", "test"), cases("harmful"))
def test_harmful_race_fails_its_test(runs, path, test):
    assert runs[path.stem, test]
    for name, (failure, findings) in runs[path.stem, test].items():
        kinds = {
            each["kind"] for each in findings if each["severity"] == "error" and on_marked_lines(each, path)
        }
        assert failure and kinds, (name, failure, outline(findings))
        assert KIND_BY_FILE.get(path.stem) in {*kinds, None}, (name, outline(findings))


@pytest.mark.parametrize(("path", "test"), cases("benign"))
def test_benign_race_is_a_warning(runs, path, test):
    assert runs[path.stem, test]
    for name, (failure, findings) in runs[path.stem, test].items():
        assert not failure, (name, outline(findings))
        assert any(on_marked_lines(each, path) for each in findings), (name, outline(findings))


@pytest.mark.parametrize(("path", "test"), cases("clean"))
def test_clean_program_is_silent(runs, path, test):
    assert runs[path.stem, test]
    for name, (failure, findings) in runs[path.stem, test].items():
        assert not failure and not findings, (name, failure, outline(findings))
