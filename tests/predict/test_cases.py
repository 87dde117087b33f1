"""`cases/hidden.py` must fail as each test says, and `cases/ordered.py` must not even run twice."""

import ast
import shutil
from pathlib import Path

import pytest

from support.projects import Project

CASES = Path(__file__).parent / "cases"
HIDDEN = (CASES / "hidden.py").read_text()
MARKED = {number for number, line in enumerate(HIDDEN.splitlines(), 1) if line.endswith("# race")}
KINDS = {
    node.name: ast.get_docstring(node)
    for node in ast.walk(ast.parse(HIDDEN))
    if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    shutil.copytree(CASES, folder, dirs_exist_ok=True)
    return Project(folder)


@pytest.fixture(scope="module")
def hidden(cases):
    return cases.pytest("--race-predict", "hidden.py")


def findings_of(run, test):
    return [each for each in run.report["findings"] if each["test"].endswith(f"::{test}")]


@pytest.mark.parametrize("test", KINDS)
def test_hidden_error_is_confirmed(hidden, test):
    assert hidden.outcomes[test] == "failure"
    assert findings_of(hidden, test)
    for finding in findings_of(hidden, test):
        assert (finding["kind"], finding["severity"]) == (KINDS[test], "error")
        assert len(finding["accesses"]) >= 2
        assert {access["line"] for access in finding["accesses"]} <= MARKED
        assert finding["replay"]
        assert bool(finding["schedule"]) == (KINDS[test] == "deadlock")


@pytest.mark.parametrize(
    ("test", "symptom"), [("test_lock", "assert 1 == 2"), ("test_deadlock_of_three", "deadlock")]
)
def test_token_alone_fails_the_test(cases, hidden, test, symptom):
    run = cases.pytest("hidden.py", f"--race-replay={findings_of(hidden, test)[0]['replay']}")
    assert run.outcomes == {test: "failure"}
    assert run.says(symptom)


def test_printed_command_shows_the_race_again(cases, hidden):
    [finding] = findings_of(hidden, "test_sections_must_swap")
    again = cases.pytest(*finding["cure"].splitlines()[-1].split()[1:])
    assert again.found() == [("test_sections_must_swap", finding["location"])]


def test_ordered_cases_are_silent_and_run_once(cases):
    run = cases.pytest("--race-predict", "--race-strict", "ordered.py")
    assert (run.status, run.report["findings"]) == (0, [])
    assert run.says("ran 0 tests again") and not run.says("WARNING")


def test_clean_cases_are_silent_and_run_once(project):
    races = Path(__file__).parents[1] / "races" / "cases"
    shutil.copytree(races, project.path, dirs_exist_ok=True)
    run = project.pytest("--race-predict", "--race-strict", "clean")
    assert (run.status, run.report["findings"]) == (0, [])
    assert run.says("ran 0 tests again") and not run.says("WARNING")
