"""The cache gives what a fresh rewrite would, whatever has happened to its files."""

import os
import sys
from pathlib import Path

import pytest

from racecheck.instrument import compiling
from racecheck.instrument.compiling import CACHE_SUFFIX, Dialect, instrumented_code
from racecheck.shadow import _core


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(sys, "pycache_prefix", None)
    path = tmp_path / "sample.py"
    path.write_text("answer = [41][0] + (1).real\n")
    return path


@pytest.fixture
def rewrites(monkeypatch):
    calls, real = [], compiling.rewrite
    monkeypatch.setattr(compiling, "rewrite", lambda *args: calls.append(args) or real(*args))
    return calls


def answer_of(path, *dialect):
    namespace = {}
    exec(instrumented_code(str(path), *dialect), namespace)
    return namespace["answer"]


def entries(folder):
    return [each for each in folder.rglob("*") if each.is_file() and each.suffix != ".py"]


def test_a_second_load_rewrites_nothing_and_no_pyc_is_written(module, rewrites):
    assert answer_of(module) == answer_of(module) == 42
    assert len(rewrites) == 1
    assert [each.suffix for each in entries(module.parent)] == [CACHE_SUFFIX]


def test_an_edit_that_keeps_size_and_time_is_noticed(module):
    answer_of(module)
    before = module.stat()
    module.write_text(module.read_text().replace("41", "51"))
    os.utime(module, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answer_of(module) == 52


def test_another_rewriter_or_dialect_does_not_use_the_entry(module, rewrites, monkeypatch):
    answer_of(module)
    monkeypatch.setattr(compiling, "_rewriter_version", lambda: b"newer")
    answer_of(module)
    answer_of(module, Dialect("other"))
    assert len(rewrites) == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda old: b"",
        lambda old: old[:12],
        lambda old: old[:-5],
        lambda old: old.replace(b"answer", b"wrongs"),
    ],
    ids=["empty", "no body", "cut short", "changed"],
)
def test_a_damaged_entry_is_replaced(module, damage):
    answer_of(module)
    [entry] = entries(module.parent)
    entry.write_bytes(damaged := damage(entry.read_bytes()))
    assert answer_of(module) == 42
    assert entry.read_bytes() != damaged


def test_a_folder_that_cannot_be_written_costs_only_time(module, rewrites):
    module.with_name("__pycache__").write_text("a file, which stops even root")
    assert answer_of(module) == answer_of(module) == 42
    assert len(rewrites) == 2


def test_a_failed_write_leaves_nothing_behind(module):
    answer_of(module)
    [entry] = entries(module.parent)
    entry.unlink()
    entry.mkdir()
    assert answer_of(module) == 42
    assert entries(module.parent) == []


def test_dont_write_bytecode_is_obeyed(module, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    answer_of(module)
    assert entries(module.parent) == []


def test_pycache_prefix_is_obeyed(module, monkeypatch, tmp_path_factory):
    monkeypatch.setattr(sys, "pycache_prefix", str(tmp_path_factory.mktemp("prefix")))
    answer_of(module)
    assert (len(entries(module.parent)), len(entries(Path(sys.pycache_prefix)))) == (0, 1)


def test_a_moved_project_reports_its_new_place(module, rewrites, tmp_path_factory):
    answer_of(module)
    moved = module.parent.rename(tmp_path_factory.mktemp("new") / "place") / module.name
    code = instrumented_code(str(moved))
    files = {each.file for each in code.co_consts if isinstance(each, _core.Site)}
    assert (code.co_filename, files, len(rewrites)) == (str(moved), {str(moved)}, 1)


@pytest.mark.parametrize(
    "source",
    [
        "\ufeffanswer = 'é'.lower()".encode(),
        "# coding: latin-1\r\nanswer = 'é'.lower()\r\n".encode("latin-1"),
        "\x0c\nif True:\r\tanswer = 'é'.lower()\r# no final newline".encode(),
        "clé = 'é'\nanswer = clé.lower()\n".encode(),
    ],
    ids=["byte order mark", "latin-1 with CRLF", "form feed, tab and CR", "non-ASCII name"],
)
def test_files_as_people_save_them(module, source):
    module.write_bytes(source)
    assert answer_of(module) == answer_of(module) == "é"
