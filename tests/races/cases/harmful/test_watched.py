"""Races that are harmless in Python, and errors under Go's rules."""

from types import SimpleNamespace

from running import in_turn

from racecheck import watch


@watch
class State:
    def __init__(self):
        self.ready = False
        self.values = {"a": 1, "b": 2}


def test_flag(both_orders):
    state = State()

    def finish():
        state.ready = True  # race

    both_orders(finish, lambda: state.ready)  # race


def test_different_keys(both_orders):
    state = State()

    def write():
        state.values["a"] = 2  # race

    both_orders(write, lambda: state.values["b"])  # race


def test_append_against_an_element(both_orders):
    devices = watch(["a"], "devices")
    both_orders(lambda: devices.append("b"), lambda: devices[0])  # race


def test_container_assigned_later():
    state = watch(SimpleNamespace())
    state.seen = set()
    in_turn(lambda: state.seen.add(1), lambda: state.seen.add(2))  # race


def test_deep():
    state = watch({"zones": {}}, deep=True)
    zone = state["zones"]["a"] = SimpleNamespace(pods=[])
    in_turn(lambda: zone.pods.append(1), lambda: zone.pods.append(2))  # race


def test_racy_flag_orders_nothing():
    state, flag = State(), SimpleNamespace(set=False)

    def write():
        state.ready = True  # race
        flag.set = True

    in_turn(write, lambda: flag.set and state.ready)  # race


def test_shrunk_during_its_own_loop():
    names = watch(["a", "b", "c"])
    for name in names:  # race
        names.remove(name)  # race
