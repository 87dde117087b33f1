"""Undoes the line breaks that terminals and mail programs put in the middle of words."""

from __future__ import annotations

import quopri
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from refsched.triage.tokens import ARGUMENTS

NARROWEST_TERMINAL = 40
QUOTED_PRINTABLE = re.compile(r"^=09|=3D=3D|[^=\n]=\n(?<=[^\n]{72}\n)", re.MULTILINE)
ENDS_IN_LOCATION = re.compile(r"(?:\.go|\.s|>):\d+(?: \+0x[0-9a-f]+)?(?: (?:fp|sp|pc)=0x[0-9a-f]+)*$")
ENDS_IN_CALL = re.compile(rf"[\w\]]\({ARGUMENTS}\)$")
ENDS_IN_HEADER = re.compile(r"(?:\]|goroutine(?: \d+)?|created at):$|in goroutine \d+$|={18}$")
REST_OF_LOCATION = re.compile(r"[0-9a-fxps=+ ]+")
STARTS_AFRESH = re.compile(r"\s{2}|\t|$")


def numbered_lines(block: str, first: int) -> Iterator[tuple[int, str]]:
    """The block's lines as they were printed, each with its number in the input."""
    if "=" in block and QUOTED_PRINTABLE.search(block):
        block = quopri.decodestring(block.encode(errors="replace")).decode(errors="replace")
    lines = block.removesuffix("\n").split("\n")
    width = _wrapping_width(lines)
    if width is None:
        yield from enumerate(lines, first)
        return
    pieces: list[str] = []
    for index, (line, following) in enumerate(zip(lines, [*lines[1:], ""], strict=True)):
        pieces.append(line)
        if not (_fills(line, width) and _runs_on("".join(pieces[-3:]), following)):
            yield first + index - len(pieces) + 1, "".join(pieces)
            pieces = []


def _wrapping_width(lines: list[str]) -> int | None:
    """The width at which frames were cut, if they were: no line of a frame is then longer."""
    frame_lines = [line for line in lines if "/" in line and ("0x" in line or " " not in line.strip())]
    for measure in (len, lambda line: len(line.expandtabs())):
        widths = Counter(map(measure, frame_lines))
        width: int = max(widths, default=0)
        if width < NARROWEST_TERMINAL:
            continue
        full = [index for index, line in enumerate(lines[:-1]) if measure(line) == width][:50]
        mended = sum(_is_mended(lines[index : index + 6], width) for index in full)
        if mended and mended * 3 >= len(full):
            return width
    return None


def _is_mended(lines: list[str], width: int) -> bool:
    """Whether the first line is no whole line of a trace, and becomes one with those that follow."""
    joined = lines[0]
    for line, following in pairwise(lines):
        if not (_fills(line, width) and _runs_on(joined, following)):
            break
        joined += following
    # A break at a space is word wrapping, which needs no mending.
    in_a_word = not lines[0].endswith(",") and not lines[1].startswith(("+0x", "fp=", "sp=", "pc="))
    return in_a_word and joined != lines[0] and _is_whole(joined)


def _fills(line: str, width: int) -> bool:
    return len(line) == width or ("\t" in line and len(line.expandtabs()) == width)


def _is_whole(line: str) -> bool:
    tail = line[-400:]
    return any(ending.search(tail) for ending in (ENDS_IN_LOCATION, ENDS_IN_CALL, ENDS_IN_HEADER))


def _runs_on(line: str, following: str) -> bool:
    if STARTS_AFRESH.match(following):
        return False
    if ENDS_IN_LOCATION.search(line[-400:]):
        return REST_OF_LOCATION.fullmatch(following) is not None
    return not _is_whole(line)
