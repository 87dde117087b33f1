"""A small project in a temporary folder, and pytest or racecheck run on it in a process of its own."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from xml.etree import ElementTree

SHOP = """
import threading

class Counter:
    def __init__(self):
        self.hits = 0
        self.misses = 0
        self.done = False
        self.lock = threading.Lock()

    def hit(self):
        self.hits += 1

    def miss(self):
        self.misses += 1

    def finish(self):
        self.done = True

    def hit_safely(self):
        with self.lock:
            self.hits += 1

def together(*functions):
    threads = [threading.Thread(target=function) for function in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

def twice(method):
    bound = getattr(Counter(), method)
    together(bound, bound)
"""
INHERITED = ("PYTEST_", "COV_", "COVERAGE_", "NO_COLOR", "FORCE_COLOR", "PY_COLORS", "CI")


@dataclass
class Run:
    status: int
    out: str
    err: str
    report: dict | None = None
    outcomes: dict | None = None

    def says(self, text):
        """Whatever the wrapping."""
        return text in " ".join((self.out + self.err).split())

    def found(self, key="findings"):
        return sorted(
            ((each["test"] or "").rpartition("::")[2], each["location"]) for each in self.report[key]
        )

    def __repr__(self):
        return f"<status {self.status}\n{self.out}{self.err}>"


class Project:
    def __init__(self, path):
        self.path = path
        self.write({"shop.py": SHOP, "pyproject.toml": ""})

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return self

    def replace(self, name, old, new):
        text = (self.path / name).read_text(encoding="utf-8")
        assert old in text
        (self.path / name).write_text(text.replace(old, new), encoding="utf-8")

    def read_json(self, name):
        return json.loads((self.path / name).read_bytes())

    def python(self, *words, stdin="", folder=".", **variables):
        environment = {key: value for key, value in os.environ.items() if not key.startswith(INHERITED)}
        environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "100", **variables}
        done = subprocess.run(
            [sys.executable, *words],
            cwd=self.path / folder,
            env=environment,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            timeout=120,
        )
        return Run(done.returncode, done.stdout, done.stderr)

    def pytest(self, *words, plugins=(), report=True, **keywords):
        """Only the plugins that are named are loaded, which halves the time."""
        outputs = [self.path / "report.json", self.path / "junit.xml"]
        for path in outputs:
            path.unlink(missing_ok=True)
        words += (f"--junitxml={outputs[1]}", *[f"--race-report={outputs[0]}"] * report)
        run = self.python(
            "-m", "pytest", *(f"-p{each}" for each in ("racecheck", *plugins)), *words, **keywords
        )
        if outputs[0].exists():
            run.report = self.read_json("report.json")
        if outputs[1].exists():
            run.outcomes = {
                case.get("name"): next((p.tag for p in case if p.tag != "properties"), "passed")
                for case in ElementTree.parse(outputs[1]).iter("testcase")
            }
        return run

    def racecheck(self, *words, **keywords):
        run = self.python("-m", "racecheck", *words, **keywords)
        if "--json" in words and run.out:
            run.report = json.loads(run.out)
        return run
