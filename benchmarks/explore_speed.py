"""Schedules a second beside frontrun's, and memory over a long search.

    python benchmarks/explore.py [--no-peer] [--schedules N]

Both tools exhaust three unlocked increments (36 traces). Times are CPU seconds, the best of
several rounds. frontrun 0.7.0 is installed into a temporary environment.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import racecheck

ROUNDS = 5
PEER_PROGRAM = f"""
import json, time, frontrun

class Counter:
    def __init__(self):
        self.value = 0

def bump(counter):
    value = counter.value
    counter.value = value + 1

rounds = []
for _ in range({ROUNDS}):
    began = time.process_time()
    result = frontrun.explore(
        Counter, bump, lambda counter: 1 <= counter.value <= 3, count=3, preemption_bound=None
    )
    rounds.append((time.process_time() - began, result.num_explored))
print(json.dumps(min(rounds)))
"""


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


def time_frontrun() -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        scripts, program = Path(folder, "bin"), Path(folder, "increments.py")
        if shutil.which("uv"):
            make = ["uv", "venv", "-q", "--python", sys.executable, folder]
            install = ["uv", "pip", "install", "-q", "--python", str(scripts / "python")]
        else:
            make, install = [sys.executable, "-m", "venv", folder], [str(scripts / "pip"), "install", "-q"]
        subprocess.run(make, check=True)
        subprocess.run([*install, "frontrun==0.7.0"], check=True)
        program.write_text(PEER_PROGRAM)
        output = subprocess.check_output([scripts / "frontrun", scripts / "python", program], cwd=folder)
    seconds, runs = json.loads(output.splitlines()[-1])
    return seconds, runs


def peak_megabytes_after(schedules: int) -> float:
    racecheck.explore(three_increments, strategy="pos", schedules=schedules)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-peer", action="store_true", help="do not install and run frontrun")
    parser.add_argument("--schedules", type=int, default=100_000, help="length of the memory run")
    options = parser.parse_args()

    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    seconds, runs = time_racecheck()
    print(f"racecheck: {runs} schedules in {seconds * 1000:.1f} ms, {runs / seconds:,.0f} a second")
    if not options.no_peer:
        peer_seconds, peer_runs = time_frontrun()
        peer_rate = peer_runs / peer_seconds
        print(f"frontrun: {peer_runs} schedules in {peer_seconds * 1000:.1f} ms, {peer_rate:,.0f} a second")
        rate = runs / seconds / peer_rate
        print(f"ratio: {rate:.1f}x the schedules a second, {peer_seconds / seconds:.1f}x sooner to exhaust")
    for schedules in (options.schedules // 100, options.schedules):
        print(f"peak memory after {schedules:,} schedules: {peak_megabytes_after(schedules):.1f} MB")


if __name__ == "__main__":
    main()
