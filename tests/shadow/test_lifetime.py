"""Shadows die with their objects, and recording stops when no race is possible."""

from support.projects import Project

PRELUDE = """
import collections, threading, types, weakref
from racecheck.shadow import _core

class Plain:
    pass

class Slotted:
    __slots__ = ("value",)

def in_a_thread(job):
    thread = threading.Thread(target=job)
    thread.start()
    thread.join()
"""


def run(tmp_path, program):
    project = Project(tmp_path).write({"program.py": PRELUDE + program})
    done = project.racecheck("run", "--strict", "program.py")
    assert done.status == 0, done
    return done.out.split()


def test_shadows_of_dead_objects_are_freed(tmp_path):
    program = """
def touch(box, items, table, members):
    box.value = 1
    items.append(box.value)
    table[box] = len(items)
    members.add(weakref.ref(Plain))
    def rebind():
        nonlocal box
        box = None
    rebind()

def churn():
    counts = []
    for rounds in (10, 3000):
        for _ in range(rounds):
            touch(Plain(), [], {}, set())
            touch(Slotted(), collections.deque(), collections.OrderedDict(), set())
            with threading.Lock():
                pass
        counts.append(_core.statistics()["shadows"])
    kept = [Plain() for _ in range(500)]
    for each in kept:
        each.value = 1
    print(counts[1] - counts[0], _core.statistics()["shadows"] - counts[1] >= 500)

in_a_thread(churn)
"""
    assert run(tmp_path, program) == ["0", "True"]


def test_recording_is_on_only_while_a_race_is_possible(tmp_path):
    program = """
box, done = Plain(), threading.Event()

def late_write():
    done.set()
    box.value = 1

print(_core.gate.on)
thread = threading.Thread(target=late_write)
thread.start()
done.wait()
while thread in list(threading._active.values()):
    pass
print(_core.gate.on)
thread.join()
print(_core.gate.on)
import racecheck
watched = racecheck.watch([])
print(_core.gate.on)
del watched
print(_core.gate.on)
"""
    assert run(tmp_path, program) == ["False", "True", "False", "True", "False"]


def test_a_race_is_found_among_hundreds_of_threads(tmp_path):
    program = """
box, gate = Plain(), threading.Barrier(300)
box.value = 0

def work(number):
    gate.wait()
    if number in (7, 299):
        box.value += 1

threads = [threading.Thread(target=work, args=(n,), name=f"worker-{n}") for n in range(300)]
for thread in threads:
    thread.start()
"""
    done = Project(tmp_path).write({"program.py": PRELUDE + program}).racecheck("run", "--json", "program.py")
    [finding] = done.report["findings"]
    assert {access["thread"] for access in finding["accesses"]} == {"worker-7", "worker-299"}
