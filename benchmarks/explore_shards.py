"""How much sooner two shards on two workers finish one test's search than one process does."""

import argparse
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
"""


def seconds_to_search(folder, schedules, *flags):
    command = [sys.executable, "-m", "pytest", "-q", "--race-explore", "--race-strategy=pos"]
    started = time.monotonic()
    subprocess.run(
        [*command, f"--race-schedules={schedules}", *flags], cwd=folder, capture_output=True, check=True
    )
    return time.monotonic() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=8000)
    schedules = parser.parse_args().schedules
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_counter.py").write_text(TEST)
        alone = seconds_to_search(folder, schedules)
        sharded = seconds_to_search(folder, schedules, "--race-shards=2", "-n2")
    print(
        f"{schedules:,} schedules: {alone:.1f} s alone, {sharded:.1f} s in two shards, {alone / sharded:.2f}x"
    )
