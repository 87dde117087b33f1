"""The scheduler under the race detector: silent by itself, and loud about a user's misuse."""

import os
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
MISUSE = """
import threading

from refsched import Plugin, Scheduler, make_node, make_pod
from refsched.config.ordered_set import OrderedSet
from refsched.plugins.volcano_devices import IgnoredDevicesList, new_resource


class Seen:
    def __init__(self):
        self.lock = threading.Lock()
        self.nodes = {}


class Unlocked(Plugin):
    def pre_filter(self, state, pod, nodes):
        state.write("seen", Seen())

    def filter(self, state, pod, node_info):
        state.read("seen").nodes[node_info.name] = True


class Locked(Unlocked):
    def filter(self, state, pod, node_info):
        with state.read("seen").lock:
            super().filter(state, pod, node_info)


def schedule(plugin):
    with Scheduler([make_node("a"), make_node("b"), make_pod("p")], plugins=[plugin]) as scheduler:
        scheduler.wait_until_idle()
        assert scheduler.placements()["default/p"]


def rebuild_while_reading(rebuild):
    ignored = IgnoredDevicesList()
    ignored.set(["x.io/share"])
    writer = threading.Thread(target=rebuild, args=(ignored,))
    writer.start()
    new_resource({"x.io/gpu": 1}, ignored)
    writer.join()


def delete_all(loop_over):
    names = OrderedSet("abc")
    for name in loop_over(names):
        names.delete(name)


def test_faulty_filter():
    schedule(Unlocked)


def test_sound_filter():
    schedule(Locked)


def test_faulty_devices():
    rebuild_while_reading(lambda ignored: ignored.names.append("x.io/cores"))


def test_sound_devices():
    rebuild_while_reading(lambda ignored: ignored.set(["x.io/cores"]))


def test_faulty_ordered_set():
    delete_all(lambda names: names)


def test_sound_ordered_set():
    delete_all(lambda names: names.names())
"""


@pytest.fixture(autouse=True)
def helpers_on_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{TESTS.parent / 'models'}{os.pathsep}{TESTS}")


def test_the_running_scheduler_has_no_race(pytester):
    pytester.makepyfile(test_running=Path(__file__).with_name("test_running.py").read_text())
    result = pytester.runpytest_subprocess("--race", "--race-strict", "--race-include=refsched")
    assert result.ret == 0
    assert result.parseoutcomes()["passed"] >= 15


def test_plain_race_fails_each_misuse_and_no_repair(pytester):
    pytester.makepyfile(test_misuse=MISUSE)
    result = pytester.runpytest_subprocess("--race", "-rf")
    result.assert_outcomes(passed=3, failed=3)
    result.stdout.fnmatch_lines(
        [f"FAILED *::test_faulty_{name}*" for name in ("filter", "devices", "ordered_set")]
    )
