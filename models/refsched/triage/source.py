"""Reads a file or stream as blocks of lines, in bounded memory."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO

from racecheck import UsageError

CHUNK = 1 << 16
BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
PACKED = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
NOT_TEXT = re.compile(r"[\x00-\x06\x0e-\x19]")


class Source:
    """Iterates over text in blocks that end at a line's end, with `\\n` for every kind of line break."""

    def __init__(self, stream: IO[bytes] | IO[str], name: str) -> None:
        self.stream = stream
        self.name = name
        # No reason to refuse the input yet: a crash often leaves NULs in a good log.
        self.looks_binary = False

    def __iter__(self) -> Iterator[str]:
        rest = ""
        for index, text in enumerate(self._decoded()):
            if index == 0:
                self.looks_binary = len(NOT_TEXT.findall(text)) * 100 > len(text)
            rest += text.replace("\0", "")
            if len(rest) >= CHUNK:
                cut = _last_break(rest)
                yield rest[:cut]
                rest = rest[cut:]
        if rest:
            yield rest

    def _decoded(self) -> Iterator[str]:
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        decoder = None
        while chunk := self.stream.read(CHUNK):
            if isinstance(chunk, bytes):
                decoder = decoder or codecs.getincrementaldecoder(self._encoding(chunk))("replace")
                yield newlines.decode(decoder.decode(chunk))
            else:
                yield newlines.decode(chunk)

    def _encoding(self, head: bytes) -> str:
        for magic, packer in PACKED.items():
            if head.startswith(magic):
                raise UsageError(f"{self.name} is a binary file ({packer}); unpack it and pass the log")
        return next((name for mark, name in BYTE_ORDER_MARKS if head.startswith(mark)), "utf-8-sig")


def _last_break(text: str) -> int:
    """Where to cut: after a line if possible, else where an endless line loses least."""
    for separator in ("\n", "\\n", " "):
        if (found := text.rfind(separator, len(text) - CHUNK)) >= 0:
            return found + len(separator)
    return len(text)
