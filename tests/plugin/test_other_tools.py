"""Under --race, other kinds of test and other plugins do what they did, and their races are found."""

import os

import pytest


def failed(run):
    return {name for name, outcome in run.outcomes.items() if outcome != "passed"}


def test_unittest_doctests_hypothesis_and_asyncio(project):
    pytest.importorskip("pytest_asyncio")
    source = '''
    import asyncio, threading, unittest
    import pytest
    from hypothesis import given, settings, strategies
    from shop import Counter, twice

    def racy_example():
        """
        >>> twice("hit")
        """

    def clean_example():
        """
        >>> Counter().hits
        0
        """

    class TestCases(unittest.TestCase):
        def setUp(self): self.method = "hit"
        def test_racy_case(self): twice(self.method)
        def test_clean_case(self): twice("hit_safely")
        def test_racy_subtest(self):
            with self.subTest(1): twice("hit")
        def test_racy_then_skipped(self):
            twice("hit")
            self.skipTest("too late")
        def test_racy_and_wrong(self):
            twice("hit")
            self.assertEqual("mine", "own")

    @settings(max_examples=5, deadline=None, derandomize=True, database=None)
    @given(strategies.integers())
    @pytest.mark.parametrize("method", ["hit", "hit_safely"], ids=["racy", "clean"])
    def test_property(method, number): twice(method)

    @pytest.mark.asyncio
    async def test_clean_tasks():
        counter = Counter()
        for _ in range(3):
            await asyncio.to_thread(counter.hit)
            counter.hit()

    @pytest.mark.asyncio
    async def test_racy_tasks():
        counter, go = Counter(), threading.Event()
        job = asyncio.get_running_loop().run_in_executor(None, lambda: (go.wait(), counter.hit()))
        go.set()
        counter.hit()
        await job
    '''
    project.write({"test_it.py": source})
    run = project.pytest("--race", "--doctest-modules", plugins=["asyncio", "hypothesispytest"])
    assert len(run.outcomes) == 11, run
    assert failed(run) == {name for name in run.outcomes if "racy" in name}, run
    assert "skipped" not in run.outcomes.values()
    assert {test for test, _ in run.found()} == failed(run)
    assert len(run.found()) == len(failed(run))
    assert run.says("'mine' != 'own'")


def test_pytest_run_parallel(project):
    pytest.importorskip("pytest_run_parallel")
    source = """
    import pytest
    from shop import Counter

    @pytest.fixture
    def counter(): return Counter()

    def test_racy(counter): counter.hit()
    def test_clean(counter): counter.hit_safely()
    def test_private(): Counter().hit()
    """
    run = project.write({"test_it.py": source}).pytest(
        "--race", "--parallel-threads=3", plugins=["run-parallel"]
    )
    assert run.found() == [("test_racy", "Counter.hits")], run
    assert (run.status, failed(run)) == (1, {"test_racy"})
    assert run.says("lost-update on Counter.hits (error)")


def test_coverage_sees_the_same_lines_and_branches(project):
    pytest.importorskip("pytest_cov")
    library = """
    def sort_out(box, items):
        if "a" in box and box["a"]:
            del box["a"]
        elif not items:
            return None
        total = sum(
            item.real
            for item in items
            if item
        )
        while items:
            box[
                "n"
            ] += items.pop()
            if box["n"] > 100:
                break
        match box:
            case {"n": 3}:
                box["seen"] = True
            case _:
                total = 0
        try:
            first, *_ = box
            return box[first].missing
        except AttributeError:
            return total
    """
    source = """
    from library import sort_out
    from shop import together, twice

    def test_alone(): assert sort_out({"n": 0}, [1, 2]) == 3
    def test_threads():
        twice("hit_safely")
        together(lambda: sort_out({"n": 0, "a": 1}, [3]), int)
    """
    project.write({"library.py": library, "test_it.py": source})

    def covered(*flags):
        words = ("--cov=.", "--cov-branch", "--cov-report=json", *flags)
        run = project.pytest(*words, plugins=["pytest_cov"], report=False)
        assert run.status == 0, run
        return project.read_json("coverage.json")["files"]

    plain = covered()
    assert plain["library.py"]["missing_lines"] == [5, 16, 20, 21]
    assert covered("--race") == plain


@pytest.mark.parametrize("core", ["ctrace", "pytrace"])
def test_the_lock_of_coverage_neither_orders_threads_nor_adds_schedules(project, core):
    pytest.importorskip("pytest_cov")
    source = """
    import pytest
    from shop import Counter, together, twice

    def test_racy():
        counter = Counter()
        together(*[lambda: (counter.hit(), Counter())] * 2)

    @pytest.mark.race_explore
    def test_clean(): twice("hit_safely")
    """
    project.write({"test_it.py": source})
    run = project.pytest("--race", "--cov=.", plugins=["pytest_cov"], COVERAGE_CORE=core)
    assert run.found() == [("test_racy", "Counter.hits")], run
    assert [(each["schedules"], each["exhaustive"]) for each in run.report["explorations"]] == [(2, True)]


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_retry_that_drops_a_report_loses_no_finding(project, workers):
    retrying = """
    from _pytest.runner import runtestprotocol

    def pytest_runtest_protocol(item, nextitem):
        runtestprotocol(item, log=False, nextitem=nextitem)
    """
    source = """
    from shop import twice
    methods = ["hit", "hit_safely", "miss", "miss"]
    def test_first(): twice(methods.pop(0))
    def test_last(): twice(methods.pop(0))
    """
    project.write({"conftest.py": retrying, "test_it.py": source})
    run = project.pytest("--race", workers, plugins=["xdist"])
    assert run.found() == [("test_first", "Counter.hits"), ("test_last", "Counter.misses")], run
    assert run.says("error, though test_it.py::test_first did not fail")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_processes_and_pickles(project):
    pytest.importorskip("cloudpickle")
    source = """
    import multiprocessing, os, pickle, subprocess, sys, threading
    from concurrent.futures import ProcessPoolExecutor
    import cloudpickle, pytest
    from shop import Counter, twice

    def work(number):
        twice("hit_safely")
        return number + 1

    def test_fork_beside_a_busy_thread():
        stop, counter = threading.Event(), Counter()
        def spin():
            while not stop.is_set():
                counter.hit_safely()
        thread = threading.Thread(target=spin)
        thread.start()
        try:
            for _ in range(5):
                if not (child := os.fork()):
                    os._exit(work(6))
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        finally:
            stop.set()
            thread.join()

    @pytest.mark.parametrize("method", ["fork", "spawn"])
    def test_pool(method):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            assert [*pool.map(work, [1, 2])] == [2, 3]

    def test_pickles():
        assert pickle.loads(pickle.dumps(work)) is work
        box = {"n": 1}
        class Local:
            def get(self):
                box["n"] += 1
                return [each for each in box.values()]
        pickled = cloudpickle.dumps(lambda: Local().get())
        assert pickle.loads(pickled)() == [2]
        program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"
        assert subprocess.check_output([sys.executable, "-c", program], input=pickled).strip() == b"[2]"

    def test_racy_afterwards(): twice("hit")
    """
    run = project.write({"test_it.py": source}).pytest("--race")
    assert (len(run.outcomes), failed(run)) == (5, {"test_racy_afterwards"}), run
    assert run.found() == [("test_racy_afterwards", "Counter.hits")]
    assert "4 tests started processes, which were not checked" in run.report["notes"]


def test_a_test_that_mocks_or_moves_the_world(project):
    source = """
    import os
    from unittest import mock
    from shop import twice

    def test_open(monkeypatch):
        monkeypatch.setattr("builtins.open", mock.mock_open(read_data="nothing"))
        twice("hit")

    def test_folder(monkeypatch, tmp_path):
        monkeypatch.chdir(tmp_path)
        twice("miss")

    def test_autospec():
        import multiprocessing, subprocess
        with mock.patch("subprocess.Popen", autospec=True) as popen:
            subprocess.Popen(["true"])
        popen.assert_called_once_with(["true"])
        with mock.patch.object(multiprocessing.Process, "start", autospec=True) as start:
            (process := multiprocessing.Process()).start()
        start.assert_called_once_with(process)

    def test_json(monkeypatch):
        monkeypatch.setattr("json.dumps", mock.Mock())
        monkeypatch.setattr("json.loads", mock.Mock())
        monkeypatch.setattr("os.path.exists", lambda path: True)
        twice("finish")
    """
    run = project.write({"test_it.py": source}).pytest("--race", "--race-update-baseline")
    assert (run.status, len(run.found("accepted"))) == (0, 3), run
    functions = [entry["functions"] for entry in project.read_json("racecheck-baseline.json")["baseline"]]
    assert functions == [["shop:Counter.finish"], ["shop:Counter.hit"], ["shop:Counter.miss"]]
    assert project.pytest("--race-strict").status == 0
