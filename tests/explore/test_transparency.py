"""Constructs that source rewriting is known to break mean the same in every schedule."""

from support.exploring import passes_exhaustively, run_all


def keeps_its_meaning(check):
    """Runs `check` in two threads that also race, so that there is more than one schedule."""

    def program():
        order = []
        run_all(lambda: order.append(check()), lambda: order.append(check()))

    return passes_exhaustively(program).schedules > 1


def test_private_names_are_mangled():
    class Account:
        def __init__(self):
            self.__balance = 1
            self.__balance += 1

    def check():
        assert vars(Account()) == {"_Account__balance": 2}

    assert keeps_its_meaning(check)


def test_augmented_assignment_works_in_place_and_evaluates_its_index_once():
    def check():
        items, keys = [], ["spare", "key"]
        table = {"key": items}
        table[keys.pop()] += [1]
        assert table["key"] is items
        assert (items, keys) == ([1], ["spare"])

    assert keeps_its_meaning(check)


def test_match_statements_match():
    class Point:
        __match_args__ = ("x",)
        ORIGIN = 0

        def __init__(self, x):
            self.x = x

    def describe(value):
        match value:
            case Point(Point.ORIGIN):
                return "origin"
            case Point(x=x) | {"x": x} | [x, *_]:
                return x

    def check():
        assert [describe(each) for each in (Point(0), Point(1), {"x": 2}, [3, 4])] == ["origin", 1, 2, 3]

    assert keeps_its_meaning(check)
