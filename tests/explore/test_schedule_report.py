"""The drawing of a schedule."""

from racecheck.findings.model import Step
from racecheck.report.schedule import render_schedule


def test_each_thread_has_a_column():
    steps = [
        Step("first", "reads x: 0", "/a/b.py", 3, "bump", "x += 1"),
        Step("second", "writes x = 1", "/a/b.py", 3, "bump", "x += 1", "first is preempted"),
        Step("second", "ends"),
    ]
    assert render_schedule(steps, 60).splitlines() == [
        "first                         second",
        "b.py:3  x += 1",
        "  reads x: 0",
        "-- first is preempted",
        "                              b.py:3  x += 1",
        "                                writes x = 1",
        "                                ends",
    ]


def test_many_threads_fit_the_width_and_text_stays_text():
    steps = [Step(f"t{number}\x1b[2J", "reads " + "x" * 90, "b.py", 1, "f", "y" * 90) for number in range(30)]
    text = render_schedule(steps, 80)
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text
    assert "[t29\\x1b[2J]" in text
