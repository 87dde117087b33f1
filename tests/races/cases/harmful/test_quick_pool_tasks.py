"""Tasks so short that one worker could run them all. Each test has a few tries, since workers can be late."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest

TRIES = 8


class Stats:
    def __init__(self):
        self.hits = 0

    def hit(self, *_):
        self.hits += 1  # race


@pytest.mark.parametrize("pool_type", [ThreadPoolExecutor, ThreadPool])
def test_map(pool_type):
    for _ in range(TRIES):
        with pool_type(4) as pool:
            list(pool.map(Stats().hit, range(2)))


def test_a_loop_against_its_executor():
    async def main():
        stats = Stats()
        task = asyncio.get_running_loop().run_in_executor(None, stats.hit)
        stats.hit()
        await task

    for _ in range(TRIES):
        asyncio.run(main())
