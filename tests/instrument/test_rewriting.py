"""Each form of access reaches an observer, and the compiler sees the same program."""

import ast
import pickle
import sys
import textwrap
from collections import deque
from types import SimpleNamespace

import pytest

from racecheck.instrument.rewrite import rewrite
from racecheck.instrument.scopes import find_variables
from racecheck.shadow import _core
from racecheck.shadow.effects import Effect
from support.instrumenting import STATES, compiled, hooks, instrumented, plain


class Box:
    def __init__(self):
        self.x = self._Box__hidden = 1


def announced(statement):
    """What the statement, as the body of a function, does to the objects that it is given."""
    things = {"box": Box(), "items": [1, 2], "table": {"k": 1}, "line": deque([1])}
    names, seen, namespace = {id(thing): name for name, thing in things.items()}, [], {}
    body = textwrap.indent(statement, "    ")
    exec(instrumented(f"import heapq\ndef run({', '.join(things)}):\n{body}"), namespace)

    observer = eval("lambda *access: note(access)", {"note": seen.append})  # which nothing instruments
    with hooks("observed", observer):
        namespace["run"](**things)
    return ", ".join(
        f"{Effect(effect).name} {names[id(target)]} {'' if key is None else key}".strip()
        for _, target, key, effect in seen
        if id(target) in names
    )


ACCESSES = {
    "box.x": "READ_ATTRIBUTE box x",
    "box.y = 1": "WRITE_ATTRIBUTE box y",
    "box.y: int = 1": "WRITE_ATTRIBUTE box y",
    "box.y: int": "",
    "del box.x": "DELETE_ATTRIBUTE box x",
    "box.x += 1": "READ_ATTRIBUTE box x, WRITE_ATTRIBUTE box x",
    "setattr(box, 'y', getattr(box, 'x'))": "READ_ATTRIBUTE box x, WRITE_ATTRIBUTE box y",
    "class Box: box.__hidden": "READ_ATTRIBUTE box _Box__hidden",
    "return (box\n    .x\n    .real)": "READ_ATTRIBUTE box x",
    "return box.x is 1, [box.x][0]": "READ_ATTRIBUTE box x, READ_ATTRIBUTE box x",
    "f'{box.x:{items[0]}}'": "READ_ATTRIBUTE box x, GET items 0",
    "(lambda y=box.x: items[y])()": "READ_ATTRIBUTE box x, GET items 1",
    "table['k'] += 1": "GET table k, SET table k",
    "del table['k']": "DELETE table k",
    "for box.y, table[0] in [(1, 2)]: pass": "WRITE_ATTRIBUTE box y, SET table 0",
    "'k' not in table": "CONTAINS table k",
    "if items and not line: pass": "SIZE items, SIZE line",
    "len(line)": "SIZE line",
    "items += line": "READ_ALL line, APPEND items",
    "first, second = items": "READ_ALL items",
    "[*items], {**table}": "READ_ALL items, READ_ALL table",
    "match items:\n    case [_, _]: pass": "READ_ALL items",
    "for each in items: pass": "ITERATE items, ITERATE items, ITERATE items",
    "[each for each in enumerate(items)]": "ITERATE items, ITERATE items, ITERATE items",
    "push = items.append\npush(1)": "APPEND items",
    "while line: del line[0]": "SIZE line, DELETE line 0, SIZE line",
    "for each in range(2): box.y = each": "WRITE_ATTRIBUTE box y, WRITE_ATTRIBUTE box y",
    "twice = items * 2\ntwice * 2\ntwice = items\ntwice * 2": "READ_ALL items, READ_ALL items",
    "line.popleft()": "REARRANGE line",
    "heapq.heappop(items)": "REARRANGE items",
}


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize("statement", ACCESSES)
def test_accesses_are_announced(statement):
    assert announced(statement) == ACCESSES[statement]


SHARED = {
    "count = 0\ndef f(): return count": {"global count"},
    "import os\ndef f(): return os, len, f": set(),
    "def f():\n global late\n late = 1": {"global late"},
    "x = 0\ndef f(x): return [x for y in x]": {"global x"},
    "def f(x): return lambda: x": set(),
    "def f():\n x = 1\n return lambda: x": set(),
    "def f():\n g = lambda: x\n x = 1": {"cell x"},
    "def f():\n for x in (): yield lambda: x": {"cell x"},
    "def f(x):\n def g():\n  nonlocal x\n  x = 1": {"cell x"},
    "def f(y): return [(x := z) for z in y], x": set(),
    "class C:\n x = 1\n def f(self): return x": set(),
    "class C:\n def f(self):\n  global __n\n  __n = 1": {"global _C__n"},
}


@pytest.mark.parametrize("source", SHARED)
def test_variables_that_threads_can_share(source):
    found = find_variables(ast.parse(source)).shared.values()
    assert {f"{'global' if each.is_global else 'cell'} {each.name}" for each in found} == SHARED[source]


@pytest.mark.parametrize(
    "source",
    ["y = x.a is 1", "assert (x.a, 'why')", "y = [(x.a, 1) (2, 3)]", "y = [[x.a, 1] [2, 3]]", "y = 1[x.a]"],
)
def test_the_compiler_warns_as_before(source):
    [warning] = compiled(plain, source)[1]
    assert compiled(instrumented, source)[1] == [warning]


def test_a_hook_on_a_constant_is_not_folded():
    namespace = {}
    exec(instrumented("def run():\n    return __debug__.real, (1, 2)[0].real\nresult = run()"), namespace)
    assert namespace["result"] == (1, 1)
    _core.observe(lambda *_: None)
    try:
        assert namespace["run"]() == (1, 1)
    finally:
        _core.observe(None)


def test_a_loop_in_a_finally_block_draws_the_same_warnings():
    source = "def f(x):\n try: pass\n finally:\n  while x.a: return"
    assert compiled(instrumented, source)[1] == compiled(plain, source)[1]


@pytest.mark.parametrize(
    ("source", "gates"),
    [
        ("while x.a:\n  x.b = x.c\n  x.d = 1", 1),
        ("for i in range(x):\n  x.b = 1\n  x.d = 1", 1),
        ("for i in x:\n  x.b = 1\n  x.d = 1", 3),  # It may be a generator that starts a thread.
        ("x.a += x.b", 1),
        ("x.a, x.b = x.b, x.a", 1),
        ("while x.a:\n  x.start()\n  x.d = 1", 3),
    ],
)
def test_only_a_statement_without_calls_is_behind_one_gate(source, gates):
    tree = rewrite(ast.parse(f"def f(x):\n{textwrap.indent(source, ' ')}"))[0]
    assert sum(getattr(node, "attr", "") == "on" for node in ast.walk(tree)) == gates


NEWER_SYNTAX = {
    (3, 11): """
        try:
            raise ExceptionGroup("", [KeyError(box.x)])
        except* KeyError as group:
            result = group.exceptions[0].args, {(1, 2): 3}[*box.pair]
    """,
    (3, 12): """
        box.T = T = "outer"
        class Stack[T: box.x.__class__](list[T]):
            limit = box.x
            def top[U](self, fallback=limit): return T.__name__, U.__name__, fallback
        result = Stack().top(), Stack.__type_params__[0].__bound__, T
    """,
    (3, 14): """
        import annotationlib
        def f(a: box.missing[0]): pass
        part = t"{box.pair[0]!r:>{box.x}} {box.x = }".interpolations[0]
        result = repr(part), annotationlib.get_annotations(f, format=annotationlib.Format.STRING)
    """,
    (3, 15): """
        lazy import colorsys
        before = type(globals()["colorsys"]).__name__
        result = before, colorsys.ONE_THIRD, [*each for each in [box.pair]], {**each for each in [vars(box)]}
    """,
}


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("version", [each for each in NEWER_SYNTAX if each <= sys.version_info])
def test_newer_syntax(version, state):
    def result_of(compiler):
        namespace = {"box": SimpleNamespace(x=1, pair=[1, 2]), "__name__": "sample"}
        exec(compiler(textwrap.dedent(NEWER_SYNTAX[version])), namespace)
        return namespace["result"]

    with hooks(state):
        assert result_of(instrumented) == result_of(plain)


def test_the_constants_of_instrumented_code_can_be_pickled():
    constants = instrumented("y = x.a").co_consts
    copies = pickle.loads(pickle.dumps(constants))
    assert _core.gate in copies
    assert [
        (each.name, each.line) for each in copies if isinstance(each, _core.Site) and each.text == "x"
    ] == [("a", 1)]
