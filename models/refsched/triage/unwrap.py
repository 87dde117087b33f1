"""Takes a program's output out of the records, escapes and markup that logs and pages put around it.

Plain prefixes (time stamps, quote marks, line numbers) stay: the tokens are found anywhere in a line.
"""

from __future__ import annotations

import html
import json
import re
from collections.abc import Iterator
from typing import Any

MAX_NESTING = 5
MAX_PARTIAL = 1 << 16
MAX_WRITERS = 32

CRI_RECORD = re.compile(r"\d{4}-\d\d-\d\dT\S{8,30} (stdout|stderr) ([PF])(?: |$)")
# Prefixes that say which of several interleaved programs wrote the line.
WRITER = re.compile(
    r"(\[pod/[^\]\s]{1,300}\])"  # kubectl logs --prefix
    r"|([A-Za-z][\w.-]{0,100}[-_]\d+) +\|"  # docker compose
    r"|(?:\w{3} [ \d]\d [\d:.]{8,15}|\d{4}-\S{10,30}) (\S{1,100} [\w.@-]{1,100}\[\d+\]):"  # syslog
)
# Prefixes that can touch the text with no space between.
GLUED_PREFIX = re.compile(
    r"\d{4}-\d\d-\d\dT[\d:.]{8,18}(?:Z|[+-]\d\d:\d\d)|[\w./-]{1,200}?\.(?:log|txt|out)-(?:\d+-)?|\d+-(?!\d)"
    r"|//+|\d{2,9}(?=[a-zA-Z]{3}|k8s|io[./]|os[./])"
)
ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|033|[^\w\s]|[nrt_ ])|#0(?:1[125]|33)|%0[9AD]")
NAMED_ESCAPES = {
    "\\n": "\n", "\\r": "", "\\t": "\t", "\\033": "\x1b",
    "#012": "\n", "#015": "", "#011": "\t", "#033": "\x1b",
    "%0A": "\n", "%0D": "", "%09": "\t",
}  # fmt: skip
COLOUR = re.compile(
    r"(?:\x1b|\^\[|[\u241b\ufffd])\[[0-9;?]{0,40}[A-Za-z]|\[[0-9;]{1,20}m(?![a-z]{2} )"
    r"|\x1b\][^\x07\x1b]{0,2000}(?:\x07|\x1b\\)|\x1b\(B"
)
LINK = re.compile(r"\[([^\[\]]{1,500})\]\((?:https?:|mailto:|/)[^()\s]{0,1000}\)")
CHAT_LINK = re.compile(r"<(?:https?://|mailto:)[^<>|\s]{1,1000}\|([^<>]{1,500})>")
BREAKING_TAG = re.compile(r"<(?:br ?/?|/(?:p|div|li|tr|pre))>", re.IGNORECASE)
TAG = re.compile(
    r"</?(?:a|b|i|p|em|strong|span|div|code|pre|font|td|tr|li|wbr|details|summary)(?: [^<>]{0,500})?/?>"
)
ENTITY = re.compile(r"&(?:[a-zA-Z]{2,8}|#\d{1,7}|#[xX][0-9a-fA-F]{1,6});")
INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"), "")
TYPOGRAPHY = INVISIBLE | dict.fromkeys(map(ord, "\u00a0\u2002\u2003\u2007\u2009\u202f\u3000"), " ")
TYPOGRAPHY |= {0x2026: "...", 0x2028: "\n", 0x2029: "\n", 0x85: "\n", 0x21B5: "\n", 0x23CE: "\n"}
NEEDS_CLEANING = re.compile(r"[\\\x1b&<]|#0|%0|\]\(|\[[0-9;]{1,20}m")
# Fields of a structured record that name the logging call, and would pass for a frame.
RECORD_METADATA = frozenset({"caller", "source", "file", "func", "function", "logger"})


class Unwrapper:
    """Turns input lines into (writer, printed line) pairs, joining lines that were logged in parts."""

    def __init__(self) -> None:
        self.partial: dict[tuple[int, str], str] = {}  # by depth of nesting and writer
        self.folded = ""
        self.writer = ""
        # Docker ends each whole line with a break, so a record without one is a part. Shippers strip them.
        self.docker_lines = False

    def feed(self, line: str) -> Iterator[tuple[str, str]]:
        if self.folded:
            line, self.folded = self.folded + line.lstrip(), ""
        # YAML folds a long quoted string with a backslash at each line's end.
        if line.endswith("\\") and "\\n" in line and len(line) < MAX_PARTIAL:
            done, _, rest = line[:-1].rpartition("\\n")
            line, self.folded = done, f"\\n{rest}"
        return self._open(line, "", 0)

    def finish(self) -> Iterator[tuple[str, str]]:
        yield from self._open(self.folded, "", 0)
        while self.partial:
            depth, writer = min(self.partial)
            yield from self._collect("\n", writer, depth)

    def _open(self, line: str, writer: str, depth: int) -> Iterator[tuple[str, str]]:
        if "\x1b" in line:
            line = COLOUR.sub("", line)
        if depth < MAX_NESTING:
            if record := _json_record(line):
                yield from self._open_record(record, writer, depth)
                return
            if "std" in line and (cri := CRI_RECORD.search(line, 0, 400)):
                text = line[cri.end() :] + ("\n" if cri[2] == "F" else "")
                yield from self._collect(text, writer + _stream(cri[1]), depth)
                return
            if (cleaned := _clean(line)) != line:
                yield from self._open_text(cleaned, writer, depth)
                return
        if not writer:
            # A line without a prefix continues the line before it.
            if named := WRITER.match(line):
                self.writer = named[named.lastindex or 0]
            writer = self.writer
        glued = GLUED_PREFIX.match(line)
        yield writer, line[glued.end() :] if glued else line

    def _open_text(self, text: str, writer: str, depth: int) -> Iterator[tuple[str, str]]:
        for line in text.split("\n"):
            yield from self._open(line.rstrip("\r"), writer, depth + 1)

    def _open_record(
        self, record: list[tuple[str, str]], writer: str, depth: int
    ) -> Iterator[tuple[str, str]]:
        fields = dict(record)
        if "Action" in fields and "Output" in fields:  # go test -json
            yield from self._collect(fields["Output"], writer + fields.get("Package", ""), depth)
        elif "log" in fields and "stream" in fields and (self.docker_lines or fields["log"].endswith("\n")):
            self.docker_lines = True
            yield from self._collect(fields["log"], writer + _stream(fields["stream"]), depth)
        else:
            texts = (f"panic: {text}" if key == "panic" else text for key, text in record)
            for text in dict.fromkeys(texts):
                yield from self._open_text(text, writer, depth)

    def _collect(self, text: str, writer: str, depth: int) -> Iterator[tuple[str, str]]:
        whole, newline, rest = (self.partial.pop((depth, writer), "") + text).rpartition("\n")
        if newline:
            yield from self._open_text(whole, writer, depth)
        if len(rest) > MAX_PARTIAL or len(self.partial) >= MAX_WRITERS:
            yield from self._open_text(rest, writer, depth)
        elif rest:
            self.partial[depth, writer] = rest


def _stream(name: str) -> str:
    """Go crashes to standard error, so a damaged record that names no stream is taken to be from there."""
    return "" if name == "stderr" else name


def _json_record(line: str) -> list[tuple[str, str]]:
    """The string fields, in order, of the JSON object that ends the line. Keys may repeat."""
    start = line.find('{"')
    if (
        start < 0
        or not line.rstrip(", ").endswith("}")
        or "oroutine" in line[:start]
        or "anic" in line[:start]
    ):
        return []
    try:
        return list(
            _strings("", json.loads(line[start:].rstrip(", "), object_pairs_hook=tuple, strict=False))
        )
    except (ValueError, RecursionError):
        return []


def _strings(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str) and key not in RECORD_METADATA:
        yield key, value
    elif isinstance(value, tuple):
        for inner_key, inner in value:
            yield from _strings(inner_key, inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _strings(key, inner)


def _clean(line: str) -> str:
    """The line with one layer of escapes and markup removed."""
    if NEEDS_CLEANING.search(line):
        line = COLOUR.sub("", ESCAPE.sub(_unescape, line))
        line = CHAT_LINK.sub(r"\1", LINK.sub(r"\1", line))
        line = TAG.sub("", BREAKING_TAG.sub("\n", line))
        line = ENTITY.sub(lambda entity: html.unescape(entity[0]), line)
    return line if line.isascii() else line.translate(TYPOGRAPHY)


def _unescape(found: re.Match[str]) -> str:
    escape = found[0]
    if escape in NAMED_ESCAPES:
        return NAMED_ESCAPES[escape]
    return chr(int(escape[2:], 16)) if len(escape) > 2 else escape[1]
