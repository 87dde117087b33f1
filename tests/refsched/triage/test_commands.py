import io
import json
import re
import runpy

import pytest

from racecheck import UsageError
from racecheck.cli.main import main
from refsched.incidents import Signature, all_incidents, find_incident
from refsched.triage import best_matches
from support.go_traces import FOLDER, K8S, crash, paste, race, read

RUNTIME = f"{K8S}/framework/runtime.(*frameworkImpl)"
UNMATCHED = race(
    ["a.io/rack.(*Fit).Reserve", f"{RUNTIME}.RunReservePluginsReserve"],
    ["a.io/rack.(*Fit).PreBind", f"{RUNTIME}.RunPreBindPlugins"],
)


@pytest.fixture
def triage(monkeypatch, capsys):
    def run(text, *words):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return main(["triage", "-", *map(str, words)]), *capsys.readouterr()

    return run


def test_a_known_trace_names_its_incident(triage):
    status, out, _ = triage(paste("pastes/devices_race_one_side_email"))
    assert status == 0
    assert "Matches ignored-devices" in out
    assert "skeleton" not in out


def test_an_unmatched_scheduler_trace_is_placed(triage):
    _, out, _ = triage(UNMATCHED)
    assert "thread: scheduling thread; phase: Reserve, plugin rack.Fit" in out
    assert "thread: binding thread; phase: PreBind" in out
    assert "May these run at once? Yes" in out
    assert "INCIDENT = Incident(" in out


def test_a_map_crash_is_compared_with_a_running_goroutine_in_the_same_code(triage):
    assert "May goroutines 6 and 8 run at once? Yes" in triage(paste("pastes/volumebinding_map_klog"))[1]


def test_an_unrelated_trace_gets_no_place_and_no_skeleton(triage):
    document = json.loads(triage(paste("runtime/race"), "--json")[1])
    assert (document["incidents"], document["skeleton"]) == ([], None)
    assert document["reports"][0]["stacks"][0]["place"] is None


def test_the_skeleton_matches_its_own_trace(triage, tmp_path):
    triage(UNMATCHED, "--skeleton", tmp_path / "new.py")
    incident = runpy.run_path(tmp_path / "new.py")["INCIDENT"]
    assert len(best_matches(read(UNMATCHED), [incident])) == 1


def test_the_skeleton_overwrites_nothing(triage, tmp_path):
    (tmp_path / "new.py").write_text("mine")
    status, _, err = triage(UNMATCHED, "--skeleton", tmp_path / "new.py")
    assert (status, (tmp_path / "new.py").read_text()) == (2, "mine")
    assert "File exists" in err


def test_pasted_text_stays_text(triage, tmp_path):
    message = "panic: \"\"\" ''' + str(1/0) {name} \x07\x9b2J \u202e \u00e9"
    text = crash(message, f"{K8S}/framework.Set['\"; 1/0 \x07].Has", f"{RUNTIME}.RunFilterPlugins")
    _, out, _ = triage(text, "--skeleton", tmp_path / "new.py")
    assert out.replace("\n", "").isprintable()
    assert "\\x07\\x9b2J \\u202e \u00e9" in out
    assert runpy.run_path(tmp_path / "new.py")["MESSAGE"] == message


def test_no_report(triage):
    status, out, err = triage(paste("pastes/no_report_prose"), "--json")
    assert (status, json.loads(out)["reports"], json.loads(out)["incidents"]) == (2, [], [])
    assert "no Go data-race report" in err


@pytest.mark.parametrize(("path", "cause"), [(FOLDER / "absent", "No such file"), (FOLDER, "directory")])
def test_an_unreadable_file(capsys, path, cause):
    assert main(["triage", str(path)]) == 2
    assert cause in capsys.readouterr().err


def test_incidents_are_listed(capsys):
    assert main(["incidents", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    references = [reference for each in listed for reference in each["references"]]
    assert len({each["name"] for each in listed}) == len(all_incidents()) >= 16
    assert len(set(references)) == len(references)
    assert all(re.fullmatch(r"[\w-]+/[\w-]+#\d+", reference) for reference in references)


def test_an_incident_is_described_by_name_or_reference(capsys):
    assert main(["incidents", "volcano-sh/volcano#3325"]) == 0
    assert find_incident("ignored-devices").description in capsys.readouterr().out


@pytest.mark.parametrize("typed", ["cyclestate-unlokced", "CycleState", "cyclestate_unlocked", "95887"])
def test_an_unknown_name_suggests_the_nearest(capsys, typed):
    assert main(["incidents", typed]) == 2
    assert "did you mean 'cyclestate-unlocked'?" in capsys.readouterr().err


@pytest.mark.parametrize("fields", [{"kinds": ("race",), "at": ()}, {"kinds": ("panic",), "at": "a.F"}])
def test_a_wrong_signature_is_refused(fields):
    with pytest.raises(UsageError):
        Signature(**fields)
