"""Random programs do exactly the same, plain and instrumented, in every state of the hooks."""

import ast

from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from racecheck.detect.detector import detector
from support.instrumenting import STATES, behaviour, compiled, hooks, instrumented, plain
from support.programs import make_program

programs = st.randoms(use_true_random=True).map(make_program)
seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def setup_module():
    detector.start()  # once, rather than for each program


def teardown_module():
    detector.stop()


def assert_same(source, see):
    (original, warnings), (hooked, hooked_warnings) = compiled(plain, source), compiled(instrumented, source)
    assert (hooked is None, hooked_warnings) == (original is None, warnings)
    assume(original)
    expected = see(original)
    for state in STATES:
        with hooks(state):
            assert see(hooked) == expected, state


@settings(seeded, max_examples=150)
@given(programs)
def test_calls_errors_positions_and_deaths(source):
    assert_same(source, behaviour)


@settings(seeded, max_examples=60)
@given(programs)
def test_line_events(source):
    assume(compiled(plain, source)[0])
    assert_same(one_statement_a_line(source), lambda code: behaviour(code, traced=True))


def one_statement_a_line(source):
    """Within a statement of several lines, a tracer may be told of one of them once more or less."""
    return compiled(lambda text: ast.unparse(ast.parse(text)), source)[0]


def test_the_comparison_sees_a_difference():
    def differ(first, second):
        return behaviour(plain(first)) != behaviour(plain(second))

    assert differ("spy[note(1)] += 1", "spy[note(1)] = spy[note(1)] + 1")
    assert differ("Spy().x; note()", "kept = Spy(); kept.x; note(); del kept")
    assert differ("try: items[9]\nexcept: caught()", "try:  items[9]\nexcept: caught()")
