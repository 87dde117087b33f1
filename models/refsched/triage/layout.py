"""Undoes the line breaks that terminals and mail programs put in the middle of words."""

from __future__ import annotations

import quopri
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from refsched.triage.tokens import ARGUMENTS, scan

NARROWEST_TERMINAL, WIDEST_TERMINAL = 40, 400
WIDTHS_TRIED = 3
QUOTED_PRINTABLE = re.compile(r"^=09|=3D=3D|p=3D0x|^[^\n]{68,74}[^=\n](?<! [fsp][pc])=$", re.MULTILINE)
LOCATION = re.compile(r"(?:\.go|\.s|>):\d+(?![\d\]:\t])|(?:\+|[fs]p=|pc=)0x")
FIELD_TYPE = re.compile(r"[> ]*(?:[}*\[]|(?:u?int\d*|float\d+|string|bool)[; ])")
CALL = re.compile(rf"[\w\]]\({ARGUMENTS}\)")
ENDS_IN_HEADER = re.compile(r"(?:\]|goroutine(?: \d+)?|created at):$|in goroutine \d+$|={18}$")
REST_OF_LOCATION = re.compile(r"[0-9a-fxps=+ ]+")
STARTS_AFRESH = re.compile(r'\s{2}|\t|$|\d{4}-\d\d-\d\d|\{"')


def numbered_lines(block: str, first: int) -> Iterator[tuple[int, str]]:
    """The block's lines as they were printed, each with its number in the input."""
    if "=\n" in block or "=09" in block:
        block = _unquoted(block)
    lines = block.replace("\xa0", " ").removesuffix("\n").split("\n")
    screen = _screen_of(lines)
    if screen is None:
        yield from enumerate(lines, first)
        return
    pieces: list[str] = []
    for index, (line, following) in enumerate(pairwise([*lines, ""])):
        pieces.append(line.removeprefix(screen.margin) if pieces else line)
        if not (screen.is_filled_by(line) and screen.runs_on("".join(pieces[-4:]), following)):
            yield first + index - len(pieces) + 1, "".join(pieces)
            pieces = []


def _unquoted(block: str) -> str:
    if not QUOTED_PRINTABLE.search(block):
        return block
    return quopri.decodestring(block.encode(errors="replace")).decode(errors="replace")


@dataclass(frozen=True)
class Screen:
    """Lines were cut at `width`, which includes a `margin` of quote marks or spaces added later."""

    width: int
    margin: str

    def is_filled_by(self, line: str) -> bool:
        return len(line) == self.width or ("\t" in line and len(line.expandtabs()) == self.width)

    def runs_on(self, line: str, following: str) -> bool:
        following = following.removeprefix(self.margin)
        if STARTS_AFRESH.match(following) or line[:12] == following[:12]:
            return False
        if LOCATION.search(line):
            return REST_OF_LOCATION.fullmatch(following) is not None
        return not (CALL.search(line) or ENDS_IN_HEADER.search(line))

    def mends(self, lines: list[str]) -> bool:
        """Whether the first line was cut inside a frame, which those that follow complete."""
        # A break at a space is word wrapping, which needs no mending.
        if lines[0].endswith(("{", ";", "struct", "]:", "at:", " by")) or FIELD_TYPE.match(lines[1]):
            return False
        pieces = [lines[0]]
        for line, following in pairwise(lines):
            if not (self.is_filled_by(line) and self.runs_on("".join(pieces), following)):
                break
            pieces.append(following.removeprefix(self.margin))
        return len(pieces) > 1 and not _frames_in(["".join(pieces)]) <= _frames_in(pieces)


def _frames_in(lines: list[str]) -> set[tuple[str, int | None]]:
    tokens = (token for line in lines for token in scan(line, 0))
    return {(token.text, token.number) for token in tokens if token.type in ("call", "location", "creator")}


def _screen_of(lines: list[str]) -> Screen | None:
    """How the frames were cut, if they were: then they end at one column, and hardly a line is longer."""
    in_frames = [index for index, line in enumerate(lines[:-1]) if _may_be_frame(line)]
    if not in_frames:
        return None
    around = (line for index in in_frames for line in lines[index : index + 2] if line.strip("> "))
    margin = min((line[: len(line) - len(line.lstrip("> "))] for line in around), key=len, default="")
    for measure in (len, _columns):
        widths = [measure(lines[index]) for index in in_frames]
        for rank, width in enumerate(sorted(set(widths), reverse=True)[:WIDTHS_TRIED]):
            screen = Screen(width, margin)
            full = [index for index, each in zip(in_frames, widths, strict=True) if each == width][:50]
            mended = sum(screen.mends(lines[index : index + 8]) for index in full)
            if mended > 2 * rank:
                return screen
    return None


def _columns(line: str) -> int:
    return len(line.expandtabs())


def _may_be_frame(line: str) -> bool:
    if not NARROWEST_TERMINAL <= len(line) + 7 <= WIDEST_TERMINAL or "://" in line:
        return False
    last_word = line.rpartition(" ")[2]
    return "0x" in line or ".(*" in line or ("/" in last_word and '"' not in last_word)
