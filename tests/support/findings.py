"""Findings made by hand, for the tests of reports, suppressions and baselines."""

from dataclasses import replace

from racecheck.findings.model import Access, Exploration, Finding, Frame, Report, Step

HOSTILE = "<img src=x onerror=document.title='owned'></style><script>alert(1)</script>{0}[a](b)\x1b[2J\udc80"
SOURCE = """\
class Counter:
    def hit(self):
        self.hits += 1

    def reset(self):
        self.hits = 0
"""


def race(*functions, file="/app/shop.py", line=3, **changes):
    accesses = tuple(
        Access("write", f"Thread-{n}", file, line, function, (Frame(file, line, function),))
        for n, function in enumerate(functions or ("hit", "hit"), 1)
    )
    finding = Finding("lost-update", "error", "Counter.hits", "an update can be lost", accesses, "t.py::test")
    return replace(finding, **changes)


def full_report(root):
    """A race, a failing schedule and an accepted finding, with every field in use."""
    file = str(root / "my shop.py")
    (root / "my shop.py").write_text(SOURCE)
    started = (Frame(str(root / "test_shop.py"), 9, "test_hits"),)

    def access(op, thread, line, function, locks=()):
        stack = (Frame(file, line, function), Frame(started[0].file, 5, "work"))
        source = SOURCE.splitlines()[line - 1].strip()
        return Access(op, thread, file, line, function, stack, locks, source, started)

    sides = (
        access("read", "Thread-1", 3, "Counter.hit"),
        access("write", "Thread-2", 6, "Counter.reset", ("lock",)),
    )
    lost = race(accesses=sides, test="test_shop.py::test_hits", cure="Hold one lock.", origin="In a fixture.")
    steps = (
        Step("Thread-1", "reads 0", file, 3, "Counter.hit", "self.hits += 1"),
        Step("Thread-2", "writes 0", file, 6, "Counter.reset", "self.hits = 0", "Thread-1 is paused"),
        Step("Thread-1", "ends"),
    )
    failing = race(
        kind="failing-schedule",
        location="my shop.py:3",
        accesses=(access("raise", "Thread-1", 3, "Counter.hit"),),
        test="test_shop.py::test_search",
        replay="token",
        cure="Repeat it:\npytest --race-replay=token",
        schedule=steps,
    )
    return Report(
        [lost, failing],
        [Exploration("test_shop.py::test_search", "dpor", 24, False, 0.5, ("a note",))],
        ["shop", "test_shop"],
        {"legacy": "its source cannot be read"},
        ["2 of 2 tests started threads"],
        [replace(lost, severity="warning", accepted_by=("baseline",))],
        root,
    )


def hostile_report(root):
    """Every text that comes from the user's program is an attack."""
    frame = Frame(f"{root}/{HOSTILE}", 1, HOSTILE)
    access = Access(HOSTILE, HOSTILE, frame.file, 1, HOSTILE, (frame, frame), (HOSTILE,), HOSTILE, (frame,))
    step = Step(HOSTILE, HOSTILE, frame.file, 1, HOSTILE, HOSTILE, HOSTILE)
    texts = dict.fromkeys(("location", "message", "test", "replay", "origin"), HOSTILE)
    finding = race(accesses=(access, access), schedule=(step,), cure=f"{HOSTILE}\n{HOSTILE}", **texts)
    search = Exploration(HOSTILE, "dpor", 1, True, 0.0, (HOSTILE,))
    accepted = replace(finding, accepted_by=(HOSTILE,))
    return Report([finding], [search], [HOSTILE], {HOSTILE: HOSTILE}, [HOSTILE], [accepted], root)
