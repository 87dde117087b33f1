"""`auto` finds bugs that hide among many like threads, or behind several preemptions."""

import threading
from types import SimpleNamespace

import pytest

from support.exploring import failure_of, run_all


def test_one_reader_sees_the_first_of_sixteen_writers_half_done():
    def program():
        shared, first, second = SimpleNamespace(a=0, b=0), threading.Lock(), threading.Lock()

        def write():
            with first:
                shared.a = 1
            with second:
                shared.b = 1

        def read():
            with first:
                begun = shared.a
            with second:
                assert shared.b or not begun

        run_all(*[write] * 16, read)

    assert failure_of(program, schedules=300).kind == "failing-schedule"


@pytest.mark.parametrize("seed", range(2))
def test_three_exact_preemptions_are_found_beside_an_unrelated_race(seed):
    def program():
        shared, seen = SimpleNamespace(value=0, noise=0), []

        def write():
            for value in range(1, 9):
                shared.value = value

        def read():
            seen.extend([shared.value, shared.value])

        def distract():
            for _ in range(6):
                shared.noise += 1

        run_all(write, read, distract, distract)
        assert seen != [3, 6]

    assert failure_of(program, seed=seed, schedules=1500).kind == "failing-schedule"
