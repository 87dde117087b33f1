"""Turns source into instrumented code, through a cache of our own that no other tool reads."""

from __future__ import annotations

import ast
import contextlib
import marshal
import os
import sys
import warnings
from _thread import _count, get_ident
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from gc import disable, enable, isenabled
from importlib.util import MAGIC_NUMBER, cache_from_source, source_hash
from io import FileIO
from os import getpid, makedirs, replace, unlink  # by name, since tests mock them
from pathlib import Path
from types import CodeType
from typing import Any

from racecheck.findings import touches
from racecheck.instrument.expressions import GATE, PLACEHOLDER, SiteFields
from racecheck.instrument.rewrite import rewrite
from racecheck.shadow import _core, effects
from racecheck.shadow.effects import Mark
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

CACHE_SUFFIX = ".racecheck"
DEEP_RECURSION = 5000


@dataclass(frozen=True)
class Dialect:
    """A pass that comes before ours, such as pytest's. `name` changes whenever its output would."""

    name: str = ""
    prepare: Callable[[ast.Module, bytes, str], None] | None = None
    borrowed: bool = False


PLAIN = Dialect()


@cache
def _rewriter_version() -> bytes:
    here = Path(__file__)
    sources = [*sorted(here.parent.glob("*.py")), Path(effects.__file__), Path(touches.__file__)]
    texts = [read_bytes(str(each)) for each in sources]
    return source_hash(b"".join([MAGIC_NUMBER, sys.version.encode(), *texts]))


def read_bytes(path: str) -> bytes:
    # Not `open`, which a test that imports something may have mocked.
    with FileIO(path) as file:
        return file.readall()


def _cache_path(path: str, dialect: Dialect, form: str) -> str:
    if dialect.borrowed:  # The standard library's folders are not ours to write in.
        path = os.path.join(os.path.dirname(__file__), f"{source_hash(os.fsencode(path)).hex()}.py")
    return f"{cache_from_source(path).removesuffix('.pyc')}{form}{CACHE_SUFFIX}"


def _store(path: str, content: bytes) -> None:
    partial = f"{path}.{getpid()}.{get_ident()}"
    try:
        makedirs(os.path.dirname(path), exist_ok=True)
        with FileIO(partial, "w") as file:
            file.write(content)
        replace(partial, path)
    except OSError:  # A read-only folder or a full disk costs only time.
        with contextlib.suppress(OSError):
            unlink(partial)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """It would walk the syntax trees again and again. Another thread could notice, so there must be none."""
    if pauses := isenabled() and not _count():
        disable()
    try:
        yield
    finally:
        if pauses:
            enable()


def _cached(path: str, dialect: Dialect, form: str, build: Callable[[ast.Module], Any]) -> Any:
    source = read_bytes(path)
    key = source_hash(b"\0".join([_rewriter_version(), dialect.name.encode(), source]))
    stored = _cache_path(path, dialect, form)
    with contextlib.suppress(OSError):
        content = read_bytes(stored)
        if content[:16] == key + source_hash(content[16:]):
            return marshal.loads(content[16:])
    with _collector_paused():
        tree = compile(source, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        if dialect.prepare:
            dialect.prepare(tree, source, path)
        result = build(tree)
    # What is borrowed is kept in racecheck's own folder, not beside anyone's source.
    if dialect.borrowed or not sys.dont_write_bytecode:
        content = marshal.dumps(result)
        _store(stored, key + source_hash(content) + content)
    return result


def _link(code: CodeType, constants: dict[object, object], filename: str, mark: Mark) -> CodeType:
    linked = tuple(
        _link(each, constants, filename, mark)
        if isinstance(each, CodeType)
        else constants.get(each, each)
        if type(each) in (bytes, frozenset)
        else each
        for each in code.co_consts
    )
    code = code.replace(co_consts=linked, co_filename=filename)
    _core.mark_code(code, mark)
    return code


def link(code: CodeType, sites: list[SiteFields], filename: str, borrowed: bool = False) -> CodeType:
    """`code` with its placeholders replaced by real sites."""
    constants: dict[object, object] = {GATE: _core.gate}
    for number, (hook, tags, name, text, line) in enumerate(sites):
        key = PLACEHOLDER % number
        constants[key] = constants[frozenset({key})] = _core.Site(hook, tags, name, text, filename, line)
    return _link(code, constants, filename, Mark.BORROWED if borrowed else Mark.CHECKED)


def compile_tree(tree: ast.Module, path: str, borrowed: bool = False) -> tuple[CodeType, list[SiteFields]]:
    def build() -> tuple[CodeType, list[SiteFields]]:
        hooked, sites = rewrite(tree, borrowed)
        return compile(hooked, path, "exec", dont_inherit=True), sites

    try:
        return build()
    except RecursionError:  # Each `elif` or `+` of a long chain takes several frames.
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, DEEP_RECURSION))
        try:
            return build()
        finally:
            sys.setrecursionlimit(limit)


def instrumented_code(path: str, dialect: Dialect = PLAIN) -> CodeType:
    code, sites = _cached(path, dialect, "", lambda tree: compile_tree(tree, path))
    return link(code, sites, path)


def code_pairs(path: str, dialect: Dialect, filename: str) -> tuple[CodeType, CodeType]:
    """The plain and instrumented code of a module that has been imported, and so has warned already."""

    def build(tree: ast.Module) -> tuple[CodeType, CodeType, list[SiteFields]]:
        return compile(tree, path, "exec", dont_inherit=True), *compile_tree(tree, path, dialect.borrowed)

    with warnings.catch_warnings(action="ignore"):
        plain, code, sites = _cached(path, dialect, "-pair", build)
    return plain, link(code, sites, filename, dialect.borrowed)
