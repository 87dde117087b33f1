"""Go traces for the triage tests: recorded ones, made-up ones, and the ways in which they get wrapped."""

import csv
import html
import io
import json
import quopri
import re
import textwrap
from pathlib import Path

import yaml

from refsched.triage import read_reports

FOLDER = Path(__file__).parent.parent / "refsched" / "triage"
PASTES = sorted(path.stem for path in (FOLDER / "pastes").glob("*.txt"))
K8S = "k8s.io/kubernetes/pkg/scheduler"
STAMP = "2026-03-04T09:15:02.481Z"


def paste(name):
    return (FOLDER / f"{name}.txt").read_bytes().decode()


def read(text):
    return list(read_reports(io.BytesIO(text if isinstance(text, bytes) else text.encode())))


def outline(reports):
    """Kinds and whole stacks: all that a wrapping must leave as it was."""
    return [(report.kind, report.stacks) for report in reports]


def goroutine(*functions, number=7, state="running"):
    frames = "".join(f"{function}(0xc0, 0x1)\n\t/src/a/b.go:12 +0x1d\n" for function in functions)
    return f"goroutine {number} [{state}]:\n{frames}\n"


def crash(headline, *functions):
    return f"{headline}\n\n{goroutine(*functions)}"


def race(*sides):
    text = "WARNING: DATA RACE\n"
    for number, (role, functions) in enumerate(zip(("Write", "Previous read"), sides, strict=False), 7):
        text += f"{role} at 0x00c0 by goroutine {number}:\n"
        text += "".join(f"  {function}()\n      /src/a/b.go:12 +0x1d\n" for function in functions) + "\n"
    return text


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def prefixed(prefix):
    return each_line(lambda line: prefix + line)


def pieces(line, width):
    return [line[start : start + width] for start in range(0, len(line), width)] or [""]


def cut_at(width):
    return each_line(lambda line: "\n".join(pieces(line.expandtabs(), width)))


def word_wrapped(width, indent=""):
    wrapper = textwrap.TextWrapper(width, indent, indent, break_long_words=False, break_on_hyphens=False)
    return each_line(wrapper.fill)


def cri(text):
    parts = (pieces(line, 50) for line in text.splitlines())
    records = (("PF"[i == len(each) - 1], part) for each in parts for i, part in enumerate(each))
    return "".join(f"{STAMP} stderr {flag} {part}\n" for flag, part in records)


def docker(text):
    parts = (part for line in f"up\n{text}".splitlines(keepends=True) for part in pieces(line, 70))
    return "".join(json.dumps({"log": part, "stream": "stderr", "time": STAMP}) + "\n" for part in parts)


def go_test_json(text, package="p"):
    parts = (part for line in text.splitlines(keepends=True) for part in pieces(line, 90))
    return "".join(json.dumps({"Action": "output", "Package": package, "Output": p}) + "\n" for p in parts)


def csv_export(text):
    out = io.StringIO()
    csv.writer(out).writerows([STAMP, line, "pod-1"] for line in text.splitlines())
    return out.getvalue()


def numbered(form):
    return lambda text: "".join(form.format(*pair) + "\n" for pair in enumerate(text.splitlines(), 98))


def twice(first, second):
    return lambda text: second(first(text))


NOISE = 'I0304 09:15:01.100548       1 loop.go:41] "Synced" took=time.Since() path="/a/b"'
WRAPPINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "double-spaced": lambda text: text.replace("\n", "\n\n"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-8-bom": lambda text: text.encode("utf-8-sig"),
    "latin-1-prose": lambda text: b"d\xe9j\xe0 vu\n" + text.encode(),
    "nul-padding": lambda text: "\0" * 5000 + text,
    "no-break-spaces": lambda text: text.expandtabs().replace(" ", "\xa0"),
    "smart-ellipsis": lambda text: text.replace("(...)", "(\u2026)"),
    "flush-left": each_line(str.strip),
    "nested-quotes": prefixed(">> > "),
    "tight-quotes": prefixed(">"),
    "diff-added": prefixed("+"),
    "diff-removed": prefixed("-"),
    "comment": prefixed("// "),
    "tight-comment": prefixed("//"),
    "hash": prefixed("# "),
    "bullets": prefixed("* "),
    "glued-time": prefixed(STAMP),
    "jenkins": prefixed(f"[{STAMP}] "),
    "stern": prefixed("kube-scheduler-cp-1 kube-scheduler "),
    "klog": prefixed("E0304 09:15:02.481516       1 runtime.go:21] "),
    "go-log": prefixed("2026/03/04 09:15:02 main.go:12: "),
    "t-log": prefixed("    harness_test.go:88: "),
    "zap-console": prefixed(f"{STAMP}\tINFO\tproc/relay.go:31\t"),
    "buildkit": prefixed("#14 3.512 "),
    "gh-run-log": prefixed(f"test (1.24)\tRun make race\t{STAMP} "),
    "heroku": prefixed(f"{STAMP} app[web.1]: "),
    "grep": numbered("logs/scheduler.log-{}-{}"),
    "grep-n": numbered("{}:{}"),
    "grep-context": numbered("{}-{}"),
    "glued-numbers": numbered("{}{}"),
    "markdown-rendered": lambda text: text.replace("(*", "("),
    "cat-n": numbered("{:6}\t{}"),
    "table": each_line(lambda line: f"| {STAMP} | {line} | pod-1 |"),
    "box": each_line(lambda line: f"\u2502 {line.expandtabs():250} \u2502"),
    "inline-code": each_line(lambda line: f"`{line}`"),
    "one-backtick-pair": lambda text: f"It says `{text.strip()}` and dies.",
    "colour": each_line(lambda line: f"\x1b[0K\x1b[31;1m{line}\x1b[0;m"),
    "colour-without-escape": each_line(lambda line: f"[31m{line}[0m"),
    "noise-between": each_line(lambda line: f"{line}\n{NOISE}"),
    "markdown-escapes": lambda text: re.sub(r"([*_\[\]()<>])", r"\\\1", text),
    "slack-links": lambda text: re.sub(r"\b(k8s\.io/[\w/]+)", r"<http://\1|\1>", text),
    "html": lambda text: "<pre>" + html.escape(text).replace("\n", "<br>").replace("+", "&#43;") + "</pre>",
    "junit": lambda text: f'<failure message="x">{html.escape(text).replace(chr(10), "&#xA;")}</failure>',
    "syslog-octal": lambda text: (
        "Mar  4 09:15:02 n1 s[2]: " + text.replace("\n", "#012").replace("\t", "#011")
    ),
    "annotation": lambda text: "::error::" + text.replace("\n", "%0A"),
    "quoted-printable": lambda text: quopri.encodestring(text.encode()),
    "csv": csv_export,
    "json-string": json.dumps,
    "json-slashes": lambda text: json.dumps({"m": text}).replace("/", "\\/"),
    "json-in-json": lambda text: json.dumps({"body": json.dumps({"msg": text})}),
    "json-cut-short": lambda text: json.dumps({"msg": text})[:-2],
    "json-pretty": lambda text: json.dumps(
        [{"text": each, "pod": "a"} for each in text.split("\n")], indent=1
    ),
    "json-array": lambda text: json.dumps(text.splitlines()),
    "json-records": each_line(lambda line: json.dumps({"caller": "a/b.go:1", "line": line, "host": "a.b"})),
    "json-log-stripped": each_line(lambda line: json.dumps({"log": line, "stream": "stderr"})),
    "logfmt": each_line(lambda line: f"ts={STAMP} msg={json.dumps(line)} pod=a"),
    "python-repr": lambda text: repr(text.encode()),
    "yaml-folded": lambda text: yaml.dump({"message": text}, default_style='"'),
    "yaml-block": lambda text: "message: |\n" + textwrap.indent(text, "    "),
    "cri": cri,
    "docker": docker,
    "docker-coloured": twice(docker, each_line(lambda line: f"\x1b[32m{line}\x1b[0m")),
    "go-test-json": go_test_json,
    "go-test-json-in-ci": twice(go_test_json, prefixed(f"{STAMP} ")),
    "cri-in-docker": twice(cri, docker),
    "one-line": lambda text: " ".join(text.split()),
    "paragraphs": lambda text: "\n\n".join(" ".join(part.split()) for part in text.split("\n\n")),
    "refilled": twice(lambda text: " ".join(text.split()), word_wrapped(72)),
    "mail-wrapped": word_wrapped(72, "> "),
    "narrow-wrapped": word_wrapped(30),
    "terminal-60": cut_at(60),
    "terminal-80": cut_at(80),
    "terminal-120": cut_at(120),
    "terminal-with-prefix": twice(prefixed(f"{STAMP} "), cut_at(100)),
    "terminal-quoted": twice(cut_at(80), prefixed("> ")),
    "terminal-indented": twice(cut_at(80), prefixed("    ")),
    "newest-first": lambda text: "\n".join(f"{STAMP} {line}" for line in reversed(text.splitlines())),
}
