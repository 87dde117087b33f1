"""Schedules a second beside frontrun's and interleave-test's, and memory over a long search.

    python benchmarks/explore_speed.py [--no-peer] [--schedules N]

The program is three unlocked increments (36 traces). racecheck and frontrun exhaust it, and
interleave-test samples it. Times are CPU seconds, the best of several rounds.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import subprocess
import sys
import threading
import time

from peers import installed

import racecheck

ROUNDS = 5
PEER_PROGRAM = f"""
import json, time

class Counter:
    def __init__(self):
        self.value = 0

def bump(counter):
    value = counter.value
    counter.value = value + 1

%s

rounds = []
for _ in range({ROUNDS}):
    began = time.process_time()
    schedules = search()
    rounds.append((time.process_time() - began, schedules))
print(json.dumps(min(rounds)))
"""
FRONTRUN = """
import frontrun

def search():
    holds = lambda counter: 1 <= counter.value <= 3
    return frontrun.explore(Counter, bump, holds, count=3, preemption_bound=None).num_explored
"""
INTERLEAVE_TEST = """
import interleave_test

def model():
    counter = Counter()
    for thread in [interleave_test.spawn(bump, counter) for _ in range(3)]:
        thread.join()
    assert 1 <= counter.value <= 3

def search():
    interleave_test.explore(model, iterations=300, seed=0)
    return 300
"""
PEERS = {
    "frontrun==0.7.0": ((3, 11), PEER_PROGRAM % FRONTRUN, "frontrun"),
    "interleave-test==0.1.0": ((3, 12), PEER_PROGRAM % INTERLEAVE_TEST, None),
}


class Counter:
    def __init__(self) -> None:
        self.value = 0


def bump(counter: Counter) -> None:
    value = counter.value
    counter.value = value + 1


def three_increments() -> None:
    counter = Counter()
    threads = [threading.Thread(target=bump, args=(counter,)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert 1 <= counter.value <= 3


def time_racecheck() -> tuple[float, int]:
    rounds = []
    for _ in range(ROUNDS):
        began = time.process_time()
        result = racecheck.explore(three_increments)
        rounds.append((time.process_time() - began, result.schedules))
        assert result.exhaustive and not result.findings
    return min(rounds)


def time_peer(requirement: str, source: str, launcher: str | None) -> tuple[float, int]:
    with installed(requirement) as scripts:
        program = scripts.with_name("increments.py")
        program.write_text(source)
        command = [*([scripts / launcher] if launcher else []), scripts / "python", program]
        seconds, runs = json.loads(subprocess.check_output(command, cwd=scripts.parent).splitlines()[-1])
    return seconds, runs


def peak_megabytes_after(schedules: int) -> float:
    racecheck.explore(three_increments, strategy="pos", schedules=schedules)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-peer", action="store_true", help="do not install and run the other tools")
    parser.add_argument("--schedules", type=int, default=100_000, help="length of the memory run")
    options = parser.parse_args()

    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    seconds, runs = time_racecheck()
    print(f"racecheck: {runs} schedules in {seconds * 1000:.1f} ms, {runs / seconds:,.0f} a second")
    for requirement, (oldest, source, launcher) in {} if options.no_peer else PEERS.items():
        if sys.version_info < oldest:
            print(f"{requirement}: not run, since it needs Python {oldest[0]}.{oldest[1]}")
            continue
        peer_seconds, peer_runs = time_peer(requirement, source, launcher)
        peer_rate = peer_runs / peer_seconds
        print(
            f"{requirement}: {peer_runs} schedules in {peer_seconds * 1000:.1f} ms, "
            f"{peer_rate:,.0f} a second; racecheck runs {runs / seconds / peer_rate:.1f}x as many"
        )
    for schedules in (options.schedules // 100, options.schedules):
        print(f"peak memory after {schedules:,} schedules: {peak_megabytes_after(schedules):.1f} MB")


if __name__ == "__main__":
    main()
