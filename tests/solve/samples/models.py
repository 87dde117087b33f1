"""Theorems about `clamp`, sound and unsound."""

from dataclasses import replace

import z3

from racecheck import Theorem

x = z3.Int("x")


def clamp(number):
    return min(number, 10)


def model(term):
    return z3.If(term > 10, 10, term)


def compare():
    for number in range(-3, 15):
        yield number, z3.simplify(model(z3.IntVal(number))).as_long(), clamp(number)


def replay(case, value):
    result = clamp(value(x))
    return None if 0 <= result <= 10 else (f"clamp({value(x)})", f"it returns {result}")


sound = Theorem(
    statement="The result is from 0 to 10.",
    bounds="any x >= 0",
    cases={"range": (x >= 0, z3.And(model(x) >= 0, model(x) <= 10))},
    compare=compare,
    replay=replay,
)
false = replace(sound, cases={"range": (True, model(x) >= 0)})
vacuous = replace(sound, cases={"range": (z3.And(x > 0, x < 0), False)})
fails_only_in_the_model = replace(sound, cases={"range": (x >= 0, model(x) <= 9)})
drifted = replace(sound, compare=lambda: [(11, 11, clamp(11))])
never_compared = replace(sound, compare=list)
empty = replace(sound, cases={})
crashes = replace(sound, compare=lambda: [1 // 0])

a, b, c = z3.Ints("a b c")
too_hard = replace(sound, cases={"cubes": (z3.And(a > 0, b > 0), a * a * a + b * b * b != c * c * c)})
