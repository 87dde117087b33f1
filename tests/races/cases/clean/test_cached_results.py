"""One thread builds a table, and another gets it from a cache that has no hooks."""

import functools
import threading

import pytest
from running import in_turn


def fill(table):
    table["a"] = 1
    return table


class Catalogue:
    @functools.cached_property
    def table(self):
        return fill({})


def test_cached_property():
    catalogue = Catalogue()
    in_turn(*[lambda: [key for key in catalogue.table]] * 2)


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache(4)])
def test_cached_function(cache):
    table, pair = cache(lambda _: fill({})), cache(lambda _: ("name", fill({})))
    in_turn(*[lambda: [key for key in table(1)]] * 2)
    in_turn(*[lambda: [key for key in pair(1)[1]]] * 2)


def test_a_cache_whose_equal_keys_look_different():
    class Key:
        def __init__(self):
            self.made_by = threading.current_thread().name

        def __eq__(self, other):
            return True

        def __hash__(self):
            return 0

    tables = {}
    in_turn(lambda: tables.setdefault(Key(), fill({})), lambda: [key for key in tables[Key()]])


def test_a_proxy_for_each_threads_own_object():
    library = {"local": threading.local()}
    exec(  # so that it is not instrumented
        "class Proxy:\n"
        "    def __getattr__(self, name): return getattr(local, name, 0)\n"
        "    def __setattr__(self, name, value): setattr(local, name, value)",
        library,
    )
    proxy = library["Proxy"]()

    def count():
        proxy.hits += 1

    in_turn(count, count)


@pytest.mark.parametrize(("arguments", "result"), [((), True), (("plugins",), None)])
def test_a_cached_function_that_is_run_once_for_its_effect(arguments, result):
    registry = {}

    @functools.cache
    def load(*_):
        fill(registry)
        return result

    in_turn(*[lambda: (load(*arguments), [name for name in registry])] * 2)
