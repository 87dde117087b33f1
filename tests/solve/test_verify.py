import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.verifying import verify

SAMPLES = Path(__file__).parent / "samples"
RIGHT = 'def same(x: int) -> int:\n    """post: _ == x"""\n    return x\n'
WRONG = RIGHT.replace("return x", "return x + (x == 4)")


@pytest.fixture(scope="module")
def decided():
    return verify("--json", SAMPLES / "decided.py")


@pytest.fixture(scope="module")
def undecided(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undecided")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return verify("--json", "--seconds", 0.5, SAMPLES / "undecided.py"), folder


@pytest.fixture(scope="module")
def models():
    return verify("--json", "--seconds", 1, SAMPLES / "models.py").by_name


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())

    return write


def test_exactly_the_true_contracts_are_proved(decided):
    proved = {name for name, each in decided.by_name.items() if each["verdict"] == "proved"}
    assert proved == {"doubles#1", "doubles#2", "may_raise", "Account.deposit"}
    assert {each["verdict"] for each in decided.by_name.values()} == {"proved", "refuted"}
    assert decided.status == 1


def test_a_proof_states_its_bounds(decided):
    first = decided.by_name["doubles#1"]
    assert (first["engine"], first["counterexample"]) == ("crosshair", None)
    assert first["statement"] == "Twice as much. post: __return__ >= x"
    assert first["bounds"] == "any x: int where 0 <= x"
    assert decided.by_name["may_raise"]["bounds"] == "any x: int; may raise ValueError"
    assert decided.by_name["Account.deposit"]["bounds"].endswith("Account only as freshly constructed")


@pytest.mark.parametrize(
    ("name", "call", "effect"),
    [
        ("needle", "needle(123463)", "it returns 7"),
        ("divides", "divides(0)", "it raises ZeroDivisionError"),
        ("liar", "liar(3)", "it returns -1"),
        ("trusts_liar", "trusts_liar(3)", "it returns -1"),
        ("appends", "appends([])", "it changes items"),
        ("calls_back", "calls_back(lambda", "it returns 3"),
        ("Account.withdraw", "withdraw(Account(0), 5)", "leaves self as Account(balance=-1)"),
        ("Line.area", "area(Line(), 9)", "it returns -1"),
    ],
)
def test_a_refutation_gives_the_call_and_what_it_did(decided, name, call, effect):
    found = decided.by_name[name]
    assert found["counterexample"].startswith(call)
    assert effect in found["detail"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("impossible", "meets the precondition"),
        ("always_raises", "vacuously"),
        ("endless_paths", "ran out"),
        ("spins", "ran out of time"),
        ("blocks", "was blocked"),
        ("exits", "SystemExit"),
        ("dies", "status 5"),
        ("reads_the_clock", "not when run"),
        ("spoils_a_global", "not when run"),
        ("writes", 'file writing operation on "written.txt"'),
        ("waits", "async"),
        ("yields", "generator"),
        ("unresolved", "'Decimal' is not defined"),
        ("decorated", "decorator"),
        ("outer.inner", "inside a function"),
    ],
)
def test_what_was_not_decided_is_unknown_and_says_why(undecided, name, reason):
    found = undecided[0].by_name[name]
    assert (found["verdict"], found["counterexample"]) == ("unknown", None)
    assert reason in found["detail"]


def test_unknown_is_named_and_fails_only_a_strict_run(undecided):
    run, folder = undecided
    assert run.status == 0
    assert "Neither proved nor refuted: impossible, always_raises" in run.err
    assert not list(folder.iterdir())
    assert verify("--strict", "--only", "waits", SAMPLES / "undecided.py").status == 1


def test_a_theorem_is_proved_or_refuted_on_the_code(models):
    assert (models["sound"]["engine"], models["sound"]["verdict"]) == ("z3", "proved")
    assert models["sound"]["detail"].endswith("agree: 18")
    assert models["false"]["verdict"] == "refuted"
    assert models["false"]["counterexample"] in {"clamp(-1)", "clamp(-2)", "clamp(-3)"}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("vacuous", "vacuously"),
        ("fails_only_in_the_model", "fails in the model"),
        ("drifted", "for 11 it gives 11, and the code 10"),
        ("never_compared", "on no input"),
        ("empty", "no cases"),
        ("crashes", "ZeroDivisionError"),
        ("too_hard", "ran out of time"),
    ],
)
def test_a_doubtful_theorem_is_unknown(models, name, reason):
    assert models[name]["verdict"] == "unknown"
    assert reason in models[name]["detail"]


def test_the_terminal_shows_bounds_inputs_and_no_control_characters():
    run = verify(SAMPLES / "decided.py", "--only", "doubles", "--only", "esc*")
    assert "bounds   any x: int where 0 <= x" in run.out
    assert "input    escapes('')" in run.out
    assert r"\x1b[2J" in run.out
    assert "\x1b" not in run.out
    assert run.out.endswith("2 proved within bounds, 1 refuted, 0 unknown\n")


def test_targets_are_modules_packages_or_files_as_people_save_them(here):
    here("plain.py", RIGHT)
    here("queue.py", WRONG)
    here("my folder/saved-on windows.py", "\ufeff" + RIGHT.replace("\n", "\r\n"))
    here("other/plain.py", WRONG)
    here("package/__init__.py", "")
    here("package/__main__.py", "raise SystemExit")
    here("package/inner/__init__.py", "")
    here("package/inner/deep.py", "from .. import inner\n" + RIGHT)
    targets = ["plain", "queue.py", "my folder/saved-on windows.py", "other/plain.py"]
    run = verify("--json", *targets, "package", "package/", "package/inner/deep.py")
    assert [(each["module"], each["verdict"]) for each in json.loads(run.out)] == [
        ("plain", "proved"),
        ("queue_", "refuted"),
        ("saved-on windows", "proved"),
        ("plain_", "refuted"),
        ("package.inner.deep", "proved"),
    ]


def test_each_bad_target_is_named_and_the_rest_are_checked(here):
    here("good.py", RIGHT)
    here("bare.py", "def f(x): return x")
    here("raises.py", "\nimport absent_dependency")
    here("broken.py", "def f(:")
    here("script.py", "import sys; sys.exit()")
    here("malformed.py", RIGHT.replace("same", "typo").replace("== x", "=="))
    here("folder/a.py", RIGHT)
    targets = ["bare", "raises", "broken.py", "script", "malformed", "folder/", "gone.py", "gone", "good"]
    run = verify("--json", *targets)
    assert run.status == 2
    assert {name: each["verdict"] for name, each in run.by_name.items()} == {
        "typo": "unknown",
        "same": "proved",
    }
    for cause in (
        "bare has no contracts, so nothing in it was checked",
        "raises does not import: ModuleNotFoundError: No module named 'absent_dependency'",
        "raises.py:2)",
        "broken.py does not import: SyntaxError",
        "script does not import: it exits",
        "malformed.py:2 is malformed",
        "no __init__.py",
        "'gone.py': no such file",
        "No module named 'gone'",
    ):
        assert cause in run.err


def test_a_module_that_ends_the_process_is_bad_input(here):
    here("fatal.py", "import os; os._exit(0)")
    run = verify("fatal")
    assert run.status == 2
    assert "fatal does not import: it ends the process" in run.err


def test_a_filter_that_matches_nothing_is_no_pass(here):
    here("good.py", RIGHT)
    run = verify("good", "--only", "sam")
    assert run.status == 2
    assert "matches no property; there are: same" in run.err


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf"])
def test_a_budget_must_be_a_positive_number(seconds):
    run = verify(f"--seconds={seconds}")
    assert run.status == 2
    assert "--seconds must be above 0" in run.err


def test_the_command_itself_imports_no_solver_and_no_checked_module(here):
    here("good.py", RIGHT)
    script = (
        "import sys; from racecheck import Theorem; from racecheck.cli.main import main\n"
        "print(main(['verify', 'good']), {'crosshair', 'z3', 'good'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("1 proved within bounds, 0 refuted, 0 unknown\n0 set()\n")
    assert done.stderr == ""
