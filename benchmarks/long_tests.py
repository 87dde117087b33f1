"""What one schedule of a long test costs, in plain runs of that test.

    python benchmarks/long_tests.py [--seconds S] [PROGRAM ...]

Each figure is the CPU time of a search over its schedules, against the mean of 50 plain runs. The plain runs
come first, before anything is instrumented.
"""

import argparse
import copy
import heapq
import json
import logging
import re
import threading
import time
from collections import Counter, OrderedDict, deque
from functools import partial

from race_workloads import in_parallel

import racecheck

PLAIN_RUNS = 50
TEXT = " ".join(f"w{number * 7919 % 300}" for number in range(4000))
SETTINGS = {"limits": [1, 2, 3], "retry": {"times": 1}}
PAIR = re.compile(r"(\w+)=(\d+)")
log = logging.getLogger(__name__)


class Account:
    def __init__(self, number):
        self.number, self.balance, self.lock = number, 100, threading.Lock()


def transfers():
    """Each step of the program takes two locks."""
    accounts = [Account(number) for number in range(8)]

    def transfer(seed):
        for turn in range(400):
            source, target = accounts[(turn + seed) % 8], accounts[(turn + seed + 1 + turn % 6) % 8]
            first, second = sorted((source, target), key=lambda each: each.number)
            with first.lock, second.lock:
                source.balance -= turn
                target.balance += turn

    in_parallel(transfer, 3)
    assert sum(each.balance for each in accounts) == 800


def bounded_buffer():
    """Two threads take turns on a condition."""
    changed, items = threading.Condition(), deque()

    def put_or_get(puts):
        for number in range(1000):
            with changed:
                while len(items) == (16 if puts else 0):
                    changed.wait()
                if puts:
                    items.append(number)
                else:
                    assert items.popleft() == number
                changed.notify_all()

    in_parallel(put_or_get, 2)


class Cache:
    def __init__(self):
        self.lock, self.entries, self.lookups = threading.RLock(), OrderedDict(), 0

    def get(self, key):
        with self.lock:
            self.lookups += 1
            if key in self.entries:
                return self.entries[key]
        value = ",".join(str(key * factor).zfill(4) for factor in range(8))
        with self.lock:
            self.entries[key] = value
            if len(self.entries) > 32:
                self.entries.popitem(last=False)
        return value


def locked_cache():
    """An object's lock is read outside that lock, and its other attributes inside."""
    cache = Cache()
    in_parallel(lambda seed: [cache.get((turn * 7 + seed) % 50) for turn in range(400)], 3)
    assert cache.lookups == 1200


def with_totals(work):
    totals, lock = Counter(), threading.Lock()

    def add(seed):
        found = work(seed)
        with lock:
            totals[seed] += len(found)

    in_parallel(add, 3)
    assert len(totals) == 3


def count_words(seed):
    counts = {}
    for word in TEXT.split():
        counts[word] = counts.get(word, 0) + 1
    return [json.dumps({"word": word, "count": count}) for word, count in sorted(counts.items())]


def parse_and_log(seed):
    heap = []
    for number in range(500):
        key, value = PAIR.match(f"k{number}={number * seed}").groups()
        log.debug("got %s", key)
        heapq.heappush(heap, (int(value), key))
    return heap


def copy_settings(seed):
    return [copy.copy(SETTINGS) | {"seed": seed} for _ in range(1000)]


PROGRAMS = {
    **{each.__name__: each for each in (transfers, bounded_buffer, locked_cache)},
    **{each.__name__: partial(with_totals, each) for each in (count_words, parse_and_log, copy_settings)},
}


def plain_seconds(program):
    began = time.process_time()
    for _ in range(PLAIN_RUNS):
        program()
    return (time.process_time() - began) / PLAIN_RUNS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", default=[*PROGRAMS])
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    plain = {name: plain_seconds(PROGRAMS[name]) for name in options.programs}
    racecheck.explore(transfers, schedules=1)  # which instruments them all
    for name, seconds in plain.items():
        began = time.process_time()
        result = racecheck.explore(PROGRAMS[name], seconds=options.seconds)
        each = (time.process_time() - began) / result.schedules
        assert not result.findings
        print(
            f"{name:16}{seconds * 1000:6.1f} ms{result.schedules:6} schedules{each / seconds:7.1f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
