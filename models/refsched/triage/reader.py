"""Reads every Go crash report in a file or stream."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from typing import IO

from racecheck import UsageError
from refsched.triage.assemble import Assembler
from refsched.triage.layout import numbered_lines
from refsched.triage.report import Report
from refsched.triage.source import Source
from refsched.triage.tokens import Token, dangles, scan
from refsched.triage.unwrap import MAX_WRITERS, Unwrapper

# A block with none of these words, between two others like it, is skipped unread.
TELLTALES = ("oroutine", "+0x", "(0x", "(...)", "panic", "fatal error", "DATA RACE")
MAX_TOKENS_REVERSED = 20_000
MAX_DANGLING = 4_000

Written = tuple[str, Token]


def read_reports(source: str | os.PathLike[str] | IO[bytes] | IO[str]) -> Iterator[Report]:
    """Yields each report in a path (`-` is standard input) or an open stream, as it is read.

    Raises `UsageError` for a file that cannot be read or is binary. Text with no report yields nothing.
    """
    if not isinstance(source, str | os.PathLike):
        yield from _read(Source(source, "the input"))
        return
    path = os.fspath(source)
    try:
        if path == "-":
            yield from _read(Source(sys.stdin.buffer, "standard input"))
        else:
            with open(path, "rb") as stream:
                yield from _read(Source(stream, repr(path)))
    except OSError as error:
        raise UsageError(f"cannot read {path!r}: {error.strerror}") from error


def _read(source: Source) -> Iterator[Report]:
    found = False
    for report in _assemble(_oldest_first(_tokens(_printed_lines(source)))):
        # A Go executable holds the runtime's messages and its own functions' names, but no numbered stack.
        if not source.looks_binary or any(stack.goroutine for stack in report.stacks):
            found = True
            yield report
    if source.looks_binary and not found:
        raise UsageError(f"{source.name} is a binary file; pass the text that the Go program printed")


def _printed_lines(blocks: Iterable[str]) -> Iterator[tuple[int, str, str]]:
    unwrapper = Unwrapper()
    first, after_telltale = 1, False
    marked = ((block, any(word in block for word in TELLTALES)) for block in blocks)
    for (block, telltale), (_, before_telltale) in pairwise(chain(marked, [("", True)])):
        if telltale or before_telltale or after_telltale:
            for number, line in numbered_lines(block, first):
                for writer, text in unwrapper.feed(line):
                    yield number, writer, text
        first += block.count("\n")
        after_telltale = telltale
    for writer, text in unwrapper.finish():
        yield first, writer, text


def _tokens(lines: Iterable[tuple[int, str, str]]) -> Iterator[Written]:
    held, held_number, held_writer = "", 0, ""
    for number, writer, line in chain(lines, [(0, "", "")]):
        text = line.rstrip()
        if held and text and writer == held_writer:
            number, text = held_number, held + " " + text.lstrip("> \t")
        elif held:
            yield from ((held_writer, token) for token in scan(held, held_number))
        if len(text) < MAX_DANGLING and dangles(text):
            held, held_number, held_writer = text, number, writer
        else:
            held = ""
            for token in scan(text, number):
                yield writer, token


def _oldest_first(tokens: Iterator[Written]) -> Iterator[Written]:
    """Turns round a paste from a log viewer that shows the newest line first."""
    head = list(islice(tokens, MAX_TOKENS_REVERSED))
    types = [token.type for _, token in sorted(head, key=lambda each: each[0]) if token.type != "name"]
    pairs = list(pairwise(types))
    forward = sum(pairs.count((header, "call")) for header in ("goroutine", "access"))
    backward = sum(pairs.count(("call", header)) for header in ("goroutine", "access"))
    if backward <= forward or len(head) == MAX_TOKENS_REVERSED:
        return chain(head, tokens)
    # The assembler measures distances forward, so lines are counted from the end.
    last = head[-1][1].line
    return ((writer, token._replace(line=last + 1 - token.line)) for writer, token in reversed(head))


def _assemble(tokens: Iterable[Written]) -> Iterator[Report]:
    assemblers: dict[str, Assembler] = {}
    for writer, token in tokens:
        # Kept in order of last use, so that the writer which has been quiet longest makes room.
        assembler = assemblers[writer] = assemblers.pop(writer) if writer in assemblers else Assembler()
        assembler.feed(token)
        if assembler.done:
            yield from assembler.done
            assembler.done.clear()
        if len(assemblers) > MAX_WRITERS:
            yield from _finish(assemblers.pop(next(iter(assemblers))))
    yield from sorted(chain.from_iterable(map(_finish, assemblers.values())), key=lambda report: report.line)


def _finish(assembler: Assembler) -> list[Report]:
    assembler.close_report()
    return assembler.done
