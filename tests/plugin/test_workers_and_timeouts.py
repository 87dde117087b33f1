import pytest

HANGS = """
import threading
import pytest
from shop import twice

accounts, journal = threading.Lock(), threading.RLock()

def test_before(): twice("hit")

@pytest.mark.timeout(1)
def test_hangs():
    barrier = threading.Barrier(2)
    def audit():
        with journal:
            barrier.wait()
            with accounts:
                pass
    threading.Thread(target=audit, name="auditor", daemon=True).start()
    with accounts:
        barrier.wait()
        with journal:
            pass

def test_after(): pass
"""
LOCKS = (
    "accounts held by MainThread, taken at test_it.py:18 in test_hangs "
    "awaited by auditor at test_it.py:15 in test_hangs.<locals>.audit "
    "journal held by auditor, taken at test_it.py:13 in test_hangs.<locals>.audit "
    "awaited by MainThread at test_it.py:20 in test_hangs Deadlock: "
)


@pytest.mark.parametrize(("method", "workers"), [("signal", 0), ("thread", 0), ("thread", 1)])
def test_a_timeout_shows_the_locks_and_loses_no_finding(project, method, workers):
    project.write({"test_it.py": HANGS})
    run = project.pytest("--race", f"--timeout-method={method}", f"-n{workers}", plugins=["timeout", "xdist"])
    assert run.status == 1, run
    assert run.says(LOCKS), run
    assert ("test_before", "Counter.hits") in run.found()
    assert run.says("2 of 3 tests started threads") == (method == "signal")
    assert ("not every test ran to its end" in run.report["notes"]) == (method == "thread")


def test_one_thread_that_waits_for_itself(project):
    source = (
        "import threading\nlock = threading.Lock()\ndef test_it():\n    lock.acquire()\n    lock.acquire()"
    )
    run = project.write({"test_it.py": source}).pytest("--race", "--timeout=0.5", plugins=["timeout"])
    assert run.says("lock held by MainThread, taken at test_it.py:4"), run
    assert run.says("Deadlock: MainThread waits for itself")


def test_a_workers_crash_loses_only_the_test_that_it_was_running(project):
    source = """
    import os
    from shop import Counter, together, twice

    def test_before():
        import only_here
        twice("hit")

    def test_odd_key():
        box = {"\\udc80": 0}
        def work(): box["\\udc80"] += 1
        together(work, work)

    def test_crashes(): os._exit(9)
    def test_after(): twice("miss")
    """
    project.write({"test_it.py": source, "only_here.py": ""})
    run = project.pytest("--race", "-n1", plugins=["xdist"])
    assert [test for test, _ in run.found()] == ["test_after", "test_before", "test_odd_key"], run
    assert run.report["instrumented"] == ["only_here", "shop", "test_it"]
    assert run.report["notes"][0] == "3 of 3 tests started threads"
    assert run.says("a worker crashed in test_it.py::test_crashes, which was therefore not checked")
    assert not run.says("crashed outside any test")
    assert run.out.count("= racecheck =") == 1
