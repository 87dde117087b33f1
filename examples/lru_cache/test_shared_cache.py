"""Two threads share a `cachetools.LRUCache`, which its documentation says needs a lock.

pytest --race --race-include cachetools examples/lru_cache
"""

import threading
from contextlib import nullcontext

from cachetools import LRUCache


def remember_from_two_threads(guard):
    cache = LRUCache(maxsize=8)

    def remember(word):
        with guard:
            cache[word] = len(word)

    threads = [threading.Thread(target=remember, args=(word,)) for word in ("race", "check")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return cache


def test_without_a_lock():
    assert remember_from_two_threads(nullcontext()).currsize == 2


def test_with_a_lock():
    assert remember_from_two_threads(threading.Lock()).currsize == 2
