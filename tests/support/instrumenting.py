"""Runs code plain and instrumented, in each state that the hooks can be in."""

import ast
import contextlib
import gc
import sys
import warnings
from functools import partial

from racecheck.detect.detector import detector
from racecheck.instrument.compiling import compile_tree, link
from racecheck.shadow import _core
from support.spies import PROGRAM, Diary, make_world

STATES = ("idle", "recording", "observed", "following calls")


@contextlib.contextmanager
def hooks(state, observer="".format):
    """The default observer takes any arguments and, being C, shows in no trace."""
    with contextlib.ExitStack() as cleanup:
        detector.start()
        cleanup.callback(detector.findings)
        cleanup.callback(detector.stop)
        detector.checkpoint()
        if state == "recording":
            cleanup.callback(_core.Thread("a thread that makes races possible").end)
        elif state in ("observed", "following calls"):
            _core.observe(observer, False, None if state == "observed" else partial(partial, "".format))
            cleanup.callback(_core.observe, None)
        elif _core.gate.on:  # A class that an earlier test watched keeps the detector recording.
            _core.detect(False)
            cleanup.callback(_core.detect, True)
        assert _core.gate.on == (state != "idle")
        yield


def plain(source):
    return compile(source, PROGRAM, "exec", dont_inherit=True)


def instrumented(source):
    return link(*compile_tree(ast.parse(source), PROGRAM), PROGRAM)


def compiled(compiler, source):
    """The code, or None if the source is wrong, and the compiler's warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            return compiler(source), sorted((each.lineno, str(each.message)) for each in caught)
        except SyntaxError:
            return None, []


def behaviour(code, traced=False):
    """All that the program is seen to do."""
    diary, tracer = Diary(), sys.gettrace()
    world = make_world(diary)
    gc.disable()
    sys.settrace(diary.trace if traced else tracer)
    try:
        with warnings.catch_warnings(action="ignore"):
            exec(code, world)
        sys.settrace(tracer)
        diary.write({name: value for name, value in world.items() if name != "__builtins__"})
        return diary.entries[:]
    finally:
        sys.settrace(tracer)
        gc.enable()  # only now, or a collection might add deaths to the diary
