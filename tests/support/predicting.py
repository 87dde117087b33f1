"""Runs a program with the core's log on."""

import ast
import linecache

from racecheck.detect.detector import detector
from racecheck.instrument.compiling import compile_tree, link
from racecheck.solve.predict import log

FILE = "/nowhere/predicted.py"


def load(source):
    """The program's `main`, instrumented."""
    linecache.cache[FILE] = (len(source), None, source.splitlines(True), FILE)
    world = {"__name__": "predicted"}
    exec(link(*compile_tree(ast.parse(source), FILE), FILE), world)
    return world["main"]


def logged(run):
    """The result of `run()`, its log, and what the detector found. The detector must be on."""
    detector.checkpoint()
    log.begin()
    try:
        result = run()
    finally:
        entries = log.end()
    return result, entries, detector.findings()
