"""How much sooner two shards on two workers finish one test's search than one process does."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TEST = """
import threading

def test_locked_counter():
    lock, total = threading.Lock(), [0]

    def count():
        for _ in range(10):
            with lock:
                total[0] += 1

    threads = [threading.Thread(target=count) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert total == [40]

def test_plain(): pass
def test_also_plain(): pass
"""
BUSY = 0.1


def cpu_seconds():
    """Of our finished children, and of the whole machine where it tells."""
    times, stat = os.times(), Path("/proc/stat")
    ours = times.children_user + times.children_system
    if not stat.exists():
        return ours, ours
    user, nice, system, _, _, _, _, stolen = map(int, stat.read_text().split()[1:9])
    return ours, (user + nice + system + stolen) / os.sysconf("SC_CLK_TCK")


def search(folder, schedules, *flags):
    """The seconds by the clock, and how many cores other programs used meanwhile."""
    command = [sys.executable, "-m", "pytest", "-q", "-pracecheck", "-pxdist", "--race-explore"]
    command += ["--race-strategy=pos", f"--race-schedules={schedules}", *flags]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    started, before = time.monotonic(), cpu_seconds()
    subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
    seconds = time.monotonic() - started
    ours, everyones = (now - then for now, then in zip(cpu_seconds(), before, strict=True))
    return seconds, max(0.0, everyones - ours) / seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=8000)
    schedules = parser.parse_args().schedules
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_counter.py").write_text(TEST)
        search(folder, 2)  # fills the caches
        alone, _ = search(folder, schedules)
        sharded, others = search(folder, schedules, "--race-shards=2", "-n2")
    print(
        f"{schedules:,} schedules: {alone:.1f} s alone, {sharded:.1f} s in two shards, {alone / sharded:.2f}x"
    )
    if others > (os.cpu_count() or 1) - 2 + BUSY:
        print(f"two cores were not free: other programs used {others:.1f} of {os.cpu_count()}")
