"""No way to a file or a descriptor leaves a search wrongly exhaustive."""

import fcntl
import io
import mmap
import os
import socket
import ssl
import sys
import termios
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import pytest

import racecheck
from racecheck.explorer.runtime import accesses
from support.exploring import passes, passes_exhaustively, run_all


def umask(folder):
    def peek():
        os.umask(os.umask(0))

    os.umask(0o22)
    run_all(peek, peek)
    return os.umask(0o22) == 0o22


def raw_file(folder):
    seen = []
    run_all(lambda: io.FileIO(folder / "new", "w").close(), lambda: seen.append((folder / "new").exists()))
    return seen[0]


def socket_file(folder):
    seen = []
    with socket.socket(socket.AF_UNIX) as server:
        run_all(partial(server.bind, "socket"), lambda: seen.append(os.path.exists("socket")))
    return seen[0]


def removed_socket_file(folder):
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind("socket")
        server.listen()
        seen = []
        run_all(lambda: seen.append(client.connect_ex("socket")), partial(os.unlink, "socket"))
    return seen == [0]


def shared_offset(folder):
    (folder / "file").write_text("ab")
    with open(folder / "file") as file, open(os.dup(file.fileno())) as copy:
        seen, jobs = [], [partial(os.read, each.fileno(), 1) for each in (file, copy)]
        run_all(lambda: seen.append(jobs[0]()), jobs[1])
    return seen == [b"a"]


def bytes_waiting(folder):
    reading, writing = os.pipe()
    seen, ask = [], partial(fcntl.ioctl, reading, termios.FIONREAD, bytes(4))
    run_all(partial(os.write, writing, b"x"), lambda: seen.append(ask()))
    os.close(reading)
    os.close(writing)
    return any(seen[0])


def moved_folder(folder):
    """The same path leads to the same file, but by way of another folder."""
    for name in ("a/b", "c"):
        (folder / name).mkdir(parents=True)
    (folder / "a/b/file").touch()
    seen = []
    run_all(lambda: [os.stat("a/b/file"), os.rename("a/b", "c/b"), os.rename("c", "a")])
    run_all(lambda: seen.append(os.path.exists("a/b/file")), partial(os.rename, "a/b", "a/z"))
    return seen[0]


def two_maps(folder):
    def bump():
        with open(folder / "file", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
            memory[0] += 1

    (folder / "file").write_bytes(b"\0")
    run_all(bump, bump)
    return (folder / "file").read_bytes() == b"\2"


def map_and_file(folder):
    (folder / "file").write_bytes(b"a")
    with open(folder / "file", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        seen = []
        run_all(partial(memory.write, b"b"), lambda: seen.append((folder / "file").read_bytes()))
    return seen == [b"b"]


PROGRAMS = [umask, raw_file, socket_file, removed_socket_file, shared_offset, bytes_waiting, moved_folder]


@pytest.mark.parametrize("is_as_at_first", [*PROGRAMS, two_maps, map_and_file])
def test_dpor_finds_the_other_order(is_as_at_first, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(partial(os.umask, os.umask(0o22)))

    def program():
        os.chdir(folder := Path(mkdtemp(dir=tmp_path)))
        assert is_as_at_first(folder), "another order"

    result = racecheck.explore(program, strategy="dpor", schedules=200)
    assert result.schedules > 1 and "another order" in result.findings[0].message


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which maps have a file")
def test_a_map_is_named_if_it_has_a_file(tmp_path):
    def program(fd):
        with mmap.mmap(fd, 2) as memory:
            run_all(lambda: memory[0], lambda: memory[1])

    passes_exhaustively(partial(program, -1))
    (tmp_path / "file").write_bytes(b"ab")
    with open(tmp_path / "file", "r+b") as file:
        assert "through `mmap`" in passes(partial(program, file.fileno()), schedules=2).notes[0]


def test_c_code_that_is_given_a_path_is_named(tmp_path):
    def load(path):
        with suppress(OSError):
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)

    (tmp_path / "roots").touch()
    notes = passes(lambda: run_all(partial(load, tmp_path / "roots")), schedules=1).notes
    assert "in the C code of _ssl.load_verify_locations()" in notes[0]


@pytest.mark.parametrize("long_trace", [1, accesses.LONG_TRACE])
@pytest.mark.parametrize("spelling", [str, Path])
def test_so_is_a_c_function_that_is_given_nothing_else(tmp_path, spelling, long_trace, monkeypatch):
    def load():
        with suppress(OSError):
            ssl._ssl._test_decode_cert(path)

    monkeypatch.setattr(accesses, "LONG_TRACE", long_trace)
    (tmp_path / "roots").touch()
    path = spelling(tmp_path / "roots")
    assert "in the C code of _ssl._test_decode_cert()" in passes(lambda: run_all(load), schedules=1).notes[0]


def test_a_path_that_is_only_passed_around_is_not(tmp_path):
    class Missing(Exception):
        pass

    passes_exhaustively(lambda: run_all(lambda: [Missing(tmp_path), [].append(tmp_path), print(tmp_path)]))


def test_redirecting_standard_output_is_named():
    def redirect():
        os.dup2(kept := os.dup(1), 1)
        os.close(kept)

    assert "redirects standard output" in passes(lambda: run_all(redirect), schedules=1).notes[0]
