"""Turns source into instrumented code, through a cache of our own that no other tool reads."""

from __future__ import annotations

import ast
import contextlib
import marshal
import os
import sys
import warnings
from _thread import get_ident
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import MAGIC_NUMBER, cache_from_source, source_hash
from io import FileIO
from pathlib import Path
from types import CodeType
from typing import Any

from racecheck.instrument.rewrite import GATE, PLACEHOLDER, SiteFields, rewrite
from racecheck.shadow import _core
from racecheck.shadow.effects import Mark

CACHE_SUFFIX = ".racecheck"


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
    sources = [here.with_name(f"{name}.py") for name in ("scopes", "escapes", "intents", "flow", "rewrite", "compiling")]
    sources += [here.parents[1] / "shadow" / "effects.py", here.parents[1] / "findings" / "touches.py"]
    return source_hash(
        MAGIC_NUMBER + sys.version.encode() + b"".join(read_bytes(str(each)) for each in sources)
    )


def read_bytes(path: str) -> bytes:
    # Not `open`, which a test that imports something may have mocked.
    with FileIO(path) as file:
        return file.readall()


def _cache_path(path: str, dialect: Dialect, form: str) -> str:
    if dialect.borrowed:  # The standard library's folders are not ours to write in.
        path = str(Path(__file__).with_name(path.replace(os.sep, "_")[-40:]))
    return f"{cache_from_source(path).removesuffix('.pyc')}{form}{CACHE_SUFFIX}"


def _cached(path: str, dialect: Dialect, form: str, build: Callable[[bytes], Any]) -> Any:
    source = read_bytes(path)
    key = source_hash(b"\0".join([_rewriter_version(), dialect.name.encode(), source]))
    stored = _cache_path(path, dialect, form)
    with contextlib.suppress(OSError):
        content = read_bytes(stored)
        if content[:16] == key + source_hash(content[16:]):
            return marshal.loads(content[16:])
    result = build(source)
    if not sys.dont_write_bytecode:
        content, partial = marshal.dumps(result), f"{stored}.{os.getpid()}.{get_ident()}"
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(stored), exist_ok=True)
            with FileIO(partial, "w") as file:
                file.write(key + source_hash(content) + content)
            os.replace(partial, stored)
    return result


def _parse(source: bytes, path: str, dialect: Dialect) -> ast.Module:
    tree = ast.parse(source, path)
    if dialect.prepare:
        dialect.prepare(tree, source, path)
    return tree


def _link(code: CodeType, constants: dict[object, object], filename: str, mark: Mark) -> CodeType:
    linked = tuple(
        _link(each, constants, filename, mark)
        if isinstance(each, CodeType)
        else constants.get(each, each)
        if type(each) in (str, frozenset)
        else each
        for each in code.co_consts
    )
    code = code.replace(co_consts=linked, co_filename=filename)
    _core.mark_code(code, mark)
    return code


def link(code: CodeType, sites: list[SiteFields], filename: str, borrowed: bool = False) -> CodeType:
    """`code` with its placeholders replaced by real sites."""
    constants: dict[object, object] = {PLACEHOLDER + GATE: _core.gate}
    for number, (hook, tags, name, text, line) in enumerate(sites):
        constants[frozenset({f"{PLACEHOLDER}{number}"})] = _core.Site(hook, tags, name, text, filename, line)
    return _link(code, constants, filename, Mark.BORROWED if borrowed else Mark.CHECKED)


def compile_tree(tree: ast.Module, path: str, borrowed: bool = False) -> tuple[CodeType, list[SiteFields]]:
    hooked, sites = rewrite(tree, borrowed)
    return compile(hooked, path, "exec", dont_inherit=True), sites


def instrumented_code(path: str, dialect: Dialect = PLAIN, filename: str | None = None) -> CodeType:
    def build(source: bytes) -> tuple[CodeType, list[SiteFields]]:
        return compile_tree(_parse(source, path, dialect), path, dialect.borrowed)

    code, sites = _cached(path, dialect, "", build)
    return link(code, sites, filename or path, dialect.borrowed)


def code_pairs(path: str, dialect: Dialect, filename: str) -> tuple[CodeType, CodeType]:
    """The plain and instrumented code of a module that has been imported, and so has warned already."""
    with warnings.catch_warnings(action="ignore"):
        plain = _cached(
            path,
            dialect,
            "-plain",
            lambda source: compile(_parse(source, path, dialect), path, "exec", dont_inherit=True),
        )
        return plain, instrumented_code(path, dialect, filename)
