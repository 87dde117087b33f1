"""What a program can learn about its own code, frames and objects."""

import copy
import gc
import importlib.util
import inspect
import pickle
import sys
import threading
import weakref
from queue import Queue
from types import SimpleNamespace

import pytest

total = 0


def events_of(function, *args):
    events = []

    def trace(frame, event, argument):
        if frame.f_code.co_filename == function.__code__.co_filename:
            events.append((event, frame.f_lineno - function.__code__.co_firstlineno))
            return trace
        return None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(previous)
    return events


def untouched(function):
    namespace = dict(globals())
    exec(inspect.getsource(function), namespace)
    return namespace[function.__name__]


# fmt: off
def spread_out(self):
    global total
    self.first = 0
    if self.step: self.second = 0  # noqa: E701
    total += self.step
    self.words = (
        self.text
        .strip()
        .split()
    )
    total = max(
        self.step,
        len(self.words),
    )
    if self.words and self.step in self.table:
        self.table[self.step].append([
            word.upper()
            for word in self.words
        ])
    for total in self.table: pass  # noqa: E701, B007
    return {
        "size": self.step,
        "rest": self.table,
    }
# fmt: on


def test_line_events():
    def state():
        return SimpleNamespace(step=1, text="a b", table={1: []})

    assert events_of(spread_out, state()) == events_of(untouched(spread_out), state())


def sample(self, first, /, *rest, flag=False):
    """Its own words."""
    count = len(rest)

    def inner():
        nonlocal count
        count += self.step
        return locals()

    self.seen = [each for each in rest if each]
    return list(locals()), list(inner()), dir()


def test_code_has_the_same_names():
    twin = untouched(sample)
    for name in ("co_varnames", "co_cellvars", "co_freevars", "co_argcount"):
        assert getattr(sample.__code__, name) == getattr(twin.__code__, name)
    assert (sample.__doc__, inspect.signature(sample)) == (twin.__doc__, inspect.signature(twin))
    assert sample(SimpleNamespace(step=1), 0, 1) == twin(SimpleNamespace(step=1), 0, 1)


def reader():
    return total.real


def test_closure_variables():
    assert inspect.getclosurevars(reader).globals == {"total": total}


def test_static_attributes():
    class Point:
        def place(self, other):
            self.x, (self.y, other.z) = 1, (2, 3)
            for self.w in ():
                pass

    expected = ["w", "x", "y"] if sys.version_info >= (3, 13) else []
    assert sorted(getattr(Point, "__static_attributes__", ())) == expected


def use(holder, items, key):
    holder.items = items
    holder.items.append(key)
    holder.table[key] = [each for each in holder.items]
    holder.table.pop(key)
    holder.items.clear()
    del holder.items


def test_nothing_holds_on_to_what_was_used():
    things = SimpleNamespace(table={}), [], SimpleNamespace
    before = [*map(sys.getrefcount, things)], len(gc.get_referrers(things[1]))
    use(*things)
    assert ([*map(sys.getrefcount, things)], len(gc.get_referrers(things[1]))) == before
    assert weakref.getweakrefcount(things[2]) == weakref.getweakrefcount(SimpleNamespace)


def test_wrong_calls_name_the_same_method():
    class Table(dict):
        pass

    with pytest.raises(TypeError, match=r"^dict\.clear\(\) takes no arguments"):
        Table().clear(1)
    with pytest.raises(AttributeError) as caught:
        Table().clean()
    assert (caught.value.name, type(caught.value.obj)) == ("clean", Table)


@pytest.mark.parametrize("function", [threading.Event.set, threading.Thread.join, Queue._put])
def test_methods_of_the_primitives_are_ordinary_functions(function):
    assert inspect.isfunction(function) and "self" in inspect.signature(function).parameters
    assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is copy.copy(function) is function
    assert weakref.ref(function)() is function
    function.note = 1
    assert vars(function).pop("note") == 1


def test_a_weak_method_of_an_event():
    event = threading.Event()
    weakref.WeakMethod(event.set)()()
    assert event.is_set()


def test_a_fresh_import_of_a_c_module_works():
    spec = importlib.util.find_spec("_queue")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    fresh = module.SimpleQueue()
    fresh.put(1)
    assert (fresh.qsize(), fresh.get()) == (1, 1)


def test_another_interpreter_works():
    for name in ("_interpreters", "_xxsubinterpreters"):
        if importlib.util.find_spec(name):
            interpreters = importlib.import_module(name)
            other = interpreters.create()
            failure = interpreters.run_string(other, "import threading\nwith threading.RLock(): pass")
            interpreters.destroy(other)
            assert failure is None
