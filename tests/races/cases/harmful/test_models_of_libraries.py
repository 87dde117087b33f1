"""Updates whose store is made by code that is not instrumented, as with pydantic, attrs or an ORM."""

import functools

import pytest
from running import in_turn

LIBRARY = {}
exec(
    """
class Validated:
    def __setattr__(self, name, value): vars(self)[name] = int(value)

class Slotted:
    __slots__ = ("hits",)
    def __setattr__(self, name, value): object.__setattr__(self, name, value)

class Column:
    def __get__(self, row, owner): return vars(row)["hits"]
    def __set__(self, row, value): vars(row)["hits"] = value

class Row:
    hits = Column()
""",
    LIBRARY,
)


@pytest.mark.parametrize("model", ["Validated", "Slotted", "Row"])
def test_an_increment(model):
    record = LIBRARY[model]()
    record.hits = 0

    def count():
        record.hits += 1  # race

    in_turn(count, count)


def test_the_way_round_a_frozen_class():
    record = LIBRARY["Validated"]()
    record.hits = 0
    in_turn(*[lambda: object.__setattr__(record, "hits", record.hits + 1)] * 2)  # race


@pytest.mark.parametrize("warm", [False, True])
def test_a_cache_orders_only_the_building_of_its_result(warm):
    @functools.cache
    def totals():
        return {"hits": 0}

    def count():
        totals()["hits"] += 1  # race
        totals()

    if warm:
        totals()
    in_turn(count, count)
