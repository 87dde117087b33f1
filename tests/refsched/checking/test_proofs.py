"""The scheduler's rules are proved, and each is refuted once the scheduler's source is broken."""

import ast
import os
import shutil
from itertools import product
from pathlib import Path

import pytest

import refsched
from refsched import Scheduler, parse_configuration
from refsched.checking.proofs.current import backoff, gang, parallelizer, queue
from refsched.incidents.multipoint_duplicate import expand_while_deleting
from refsched.scheduler.parts import Parts
from support.verifying import verify

MODELS = "checking/proofs/current"
DOUBLE_FIRST = ("queue/backoff.py", "if seconds > maximum - seconds:", "if seconds + seconds > maximum:")
ANY_WAITER = ("plugins/coscheduling.py", "assigned == 1 and assigned < min_member", "assigned < min_member")
OVERLAP = ("framework/parallelizer.py", "min(start + size, pieces)", "min(start + size + 1, pieces)")
LEFT_BEHIND = ("queue/scheduling_queue.py", "del self._unschedulable[entry.pod.key]", "pass")
# By property: edits of the source, each as file, old text and new text. A theorem's second is to its model.
BREAKS = {
    "ordered_set_inserts_once": [
        ("config/ordered_set.py", "if name not in self._names:", "if name not in self._names[-2:]:")
    ],
    "ordered_set_deletes_one": [("config/ordered_set.py", "return list(self._names)", "return self._names")],
    "multi_point_loads_each_once": [("config/expansion.py", "inherited.delete(name)", "pass")],
    "multi_point_keeps_the_order": [("config/expansion.py", "in remaining.names():", "in remaining:")],
    "backoff_is_monotone": [("queue/backoff.py", "return maximum\n", "return initial\n")],
    "backoff_is_capped": [("queue/backoff.py", "if seconds > maximum - seconds:", "if seconds > maximum:")],
    "normalized_scores_are_in_range": [("framework/scores.py", "max(scores, default", "min(scores, default")],
    "allocation_scores_are_in_range": [
        ("plugins/node_resources.py", "min(requested, capacity) * MAX", "requested * MAX")
    ],
    "nodes_to_find_are_enough_and_exist": [
        ("scheduler/algorithm.py", "max(MIN_NODES_TO_FIND, node_count * share", "max(1, node_count * share")
    ],
    "resources_add_and_subtract": [("api/resources.py", "total = dict(first)", "total = first")],
    "requests_are_the_peak": [("api/resources.py", "running = starting", "running = dict(requests)")],
    "quantities_round_up": [("api/quantity.py", "-(-thousandths // 1000)", "thousandths // 1000")],
    "a_pod_fits_exactly_when_there_is_room": [
        ("plugins/node_resources.py", "if amount > capacity - requested", "if amount >= capacity - requested")
    ],
    "node_info_clones_are_independent": [
        ("framework/node_info.py", "dict(source.requested)", "source.requested")
    ],
    "cycle_state_clones_are_independent": [
        ("framework/cycle_state.py", "value.clone() if hasattr", "value if hasattr")
    ],
    "backoff_cannot_overflow": [
        DOUBLE_FIRST,
        (f"{MODELS}/backoff.py", "z3.Or(is_capped, sum_fits)", "sum_fits"),
    ],
    "gang_activates_each_sibling_once": [ANY_WAITER, (f"{MODELS}/gang.py", "assigned == 1, ", "")],
    "chunks_cover_each_piece_once": [
        OVERLAP,
        (f"{MODELS}/parallelizer.py", "chunk * size + size,", "chunk * size + size + 1,"),
    ],
    "a_pod_is_in_exactly_one_place": [
        LEFT_BEHIND,
        (f"{MODELS}/queue.py", "_place(state._replace(unschedulable=NO))", "_place(state)"),
    ],
}
THEOREMS = {
    "backoff_cannot_overflow": backoff,
    "gang_activates_each_sibling_once": gang,
    "chunks_cover_each_piece_once": parallelizer,
    "a_pod_is_in_exactly_one_place": queue,
}


@pytest.fixture
def verify_edited(tmp_path, monkeypatch):
    def run(edits, names):
        copy = tmp_path / "refsched"
        shutil.copytree(Path(refsched.__file__).parent, copy)
        for file, old, new in edits:
            source = (copy / file).read_text()
            assert source.count(old) == 1, f"{file} has changed: give this break its new text"
            (copy / file).write_text(source.replace(old, new))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        return verify("--json", *(f"--only={name}" for name in names))

    return run


@pytest.mark.timeout(900)
def test_every_rule_is_proved_and_has_a_broken_variant():
    run = verify("--json", "--strict", "--seconds", 120)
    assert {name: each["verdict"] for name, each in run.by_name.items()} == dict.fromkeys(BREAKS, "proved")
    assert {name for name, each in run.by_name.items() if each["engine"] == "z3"} == set(THEOREMS)
    assert all(each["bounds"] and each["statement"] for each in run.by_name.values())
    assert run.status == 0


@pytest.mark.parametrize("name", BREAKS)
def test_a_broken_variant_is_refuted(verify_edited, name):
    run = verify_edited(BREAKS[name], [name])
    assert run.by_name[name]["verdict"] == "refuted", run.out
    assert run.by_name[name]["counterexample"]
    assert not any(error in run.by_name[name]["detail"] for error in ("NameError", "TypeError"))
    assert run.status == 1


def test_no_theorem_is_proved_of_code_that_has_left_its_model(verify_edited):
    run = verify_edited([BREAKS[name][0] for name in THEOREMS], THEOREMS)
    assert set(run.by_name) == set(THEOREMS)
    for each in run.by_name.values():
        assert each["verdict"] == "unknown"
        assert each["detail"].startswith("the model is not the code")


@pytest.mark.parametrize("name", THEOREMS)
def test_a_model_and_the_code_agree(name):
    rows = list(getattr(THEOREMS[name], name).compare())
    assert len(rows) > 200
    assert [row for row in rows if row[1] != row[2]] == []


def test_the_real_queue_is_driven_through_every_operation_from_every_place():
    made = {(step.operation, step.before) for step in queue.real_steps()}
    possible = set(product(queue.OPERATIONS, [(), *((place,) for place in queue.PLACES)]))
    barred = {("add", ("in-flight",))} | {
        (operation, places)
        for operation, places in possible
        if operation in ("done", "requeue") and places != ("in-flight",)
    }
    assert possible - made == barred


def test_the_historical_faults_are_refuted_with_inputs_that_show_them():
    run = verify("--json", "refsched.checking.proofs.historical")
    assert run.status == 1
    call = run.by_name["multi_point_loads_each_once"]["counterexample"]
    order = expand_while_deleting(*ast.literal_eval(call.removeprefix("multi_point_loads_each_once")))
    assert len(set(order)) < len(order)
    storm = run.by_name["gang_activates_each_sibling_once"]
    assert storm["counterexample"] == "a gang of 3 with minMember 3"
    assert "asks for 4 activations, where 2 would do" in storm["detail"]


def test_the_historical_loop_makes_the_scheduler_load_a_plugin_twice():
    names = ("TaintToleration", "NodeAffinity", "PodTopologySpread")
    configuration = parse_configuration(
        {"profiles": [{"plugins": {"score": {"enabled": [{"name": name} for name in names]}}}]}
    )
    scheduler = Scheduler((), configuration, parts=Parts(expand_multi_point=expand_while_deleting))
    order = scheduler.profiles["default-scheduler"].order["score"]
    assert list(order[:3]) == ["TaintToleration", "PodTopologySpread", "PodTopologySpread"]
