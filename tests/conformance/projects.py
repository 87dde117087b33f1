"""Runs other projects' test suites plainly and under racecheck, and compares outcomes and CPU time.

    python tests/conformance/projects.py [--modes cold,warm,xdist,explore] [--work DIR] [PROJECT ...]

Each sdist is downloaded into the work folder and installed in a virtual environment there, which also
sees the packages of the Python that runs this. Logs and reports stay beside it. The exit status is 1 if
an outcome differs for any reason but a finding. Findings are listed, to be read.
"""

import argparse
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree


@dataclass(frozen=True)
class Project:
    version: str
    needs: tuple[str, ...] = ()
    plugins: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    start_up: str = "pass"  # run by each of its processes


PROJECTS = {
    "cachetools": Project("8.0.5"),
    "more-itertools": Project("11.2.1"),
    "filelock": Project(
        "3.20.3", ("pytest-asyncio", "pytest-mock", "virtualenv"), ("asyncio", "pytest_mock")
    ),
    "tenacity": Project("9.2.1", ("tornado", "trio")),
    "click": Project("8.5.1"),
    # Its configuration tests may look names up in the DNS, and its workers would empty each other's folder.
    "paramiko": Project(
        "5.1.0",
        ("pytest-relaxed", "icecream"),
        ("relaxed",),
        ("--deselect=tests/test_config.py",),
        "os.environ['TEST_FOLDER'] = f'target-{os.getpid()}'",
    ),
}
MODES = {
    "plain": (),
    "cold": ("--race",),
    "warm": ("--race",),
    "xdist": ("--race", "-n", "2"),
    "explore": ("--race-explore", "--race-seconds=1"),
}
HANG_SECONDS = 900


@dataclass
class Run:
    outcomes: dict[str, str]
    report: dict
    cpu_seconds: float
    seconds: float


def install(name, work):
    """The folder that holds the project's `source` and its `venv`."""
    home, project = work / name, PROJECTS[name]
    if (home / "source").exists():
        return home
    shutil.rmtree(home, ignore_errors=True)
    subprocess.run([sys.executable, "-m", "venv", home / "venv"], check=True)
    [packages] = home.glob("venv/lib/*/site-packages")
    outer = sysconfig.get_path("purelib")
    (packages / "outer.pth").write_text(f"import os, site; site.addsitedir({outer!r}); {project.start_up}")
    pip = [home / "venv/bin/python", "-m", "pip", "-qq"]
    wanted = f"{name}=={project.version}"
    subprocess.run([*pip, "download", "--no-deps", "--no-binary", name, "-d", home, wanted], check=True)
    [sdist] = home.glob("*.tar.gz")
    subprocess.run([*pip, "install", "--ignore-installed", "--no-deps", sdist], check=True)
    subprocess.run([*pip, "install", wanted, *project.needs], check=True)
    subprocess.run(["tar", "xf", sdist], cwd=home, check=True)
    (home / sdist.name.removesuffix(".tar.gz")).rename(home / "source")
    return home


def children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def read_outcomes(path):
    outcomes = {}
    for case in ElementTree.parse(path).iter("testcase"):
        tags = [child.tag for child in case if child.tag in ("failure", "error", "skipped")]
        outcomes[f"{case.get('classname')}::{case.get('name')}"] = tags[0] if tags else "passed"
    return outcomes


def run_suite(home, mode, extra=()):
    junit, report = home / f"{mode}.xml", home / f"{mode}.json"
    stale = home.rglob("*.racecheck") if mode == "cold" else ()
    for path in (junit, report, *stale):
        path.unlink(missing_ok=True)
    command = [
        home / "venv/bin/python",
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        f"--junitxml={junit}",
    ]
    project = PROJECTS[home.name]
    command += [f"-p{plugin}" for plugin in ("racecheck", "timeout", "xdist", *project.plugins)]
    command += [*project.options, *MODES[mode], *extra, "tests"]
    command += [f"--race-report={report}"] if mode != "plain" else []
    # The suites get no keys, agents or settings of whoever runs them.
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "LANG": "C.UTF-8"}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    cpu, began = children_cpu_seconds(), time.monotonic()
    with open(home / f"{mode}.log", "w") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        subprocess.run(command, cwd=home / "source", env=environment, timeout=HANG_SECONDS, **streams)
    return Run(
        read_outcomes(junit) if junit.exists() else {},
        json.loads(report.read_text()) if report.exists() else {},
        children_cpu_seconds() - cpu,
        time.monotonic() - began,
    )


def junit_name(node_id):
    path, bracket, parameters = node_id.partition("[")
    *owners, test = path.replace(".py::", "::").replace("/", ".").split("::")
    return f"{'.'.join(owners)}::{test}{bracket}{parameters}"


def compare(name, mode, plain, run):
    """Prints the comparison, and returns whether the two runs agree."""
    findings = run.report.get("findings", [])
    errors = [each for each in findings if each["severity"] == "error"]
    explained = {junit_name(each["test"]) for each in errors if each["test"]}
    tests = sorted((plain.outcomes.keys() | run.outcomes.keys()) - explained)
    differing = [test for test in tests if plain.outcomes.get(test) != run.outcomes.get(test)]
    modules = len(run.report.get("instrumented", []))
    print(
        f"{name} {mode}: {len(run.outcomes)} tests, {len(differing)} differ, {len(explained)} have errors, "
        f"{len(findings) - len(errors)} warnings, {len(run.report.get('explorations', []))} searches, "
        f"{modules} modules, {run.cpu_seconds / plain.cpu_seconds:.2f}x CPU, {run.seconds:.0f} s"
    )
    for test in differing[:20]:
        print(f"  differs: {test}: {plain.outcomes.get(test)}, then {run.outcomes.get(test)}")
    for module, reason in run.report.get("not_instrumented", {}).items():
        print(f"  not instrumented: {module}: {reason}")
    for text, count in sorted(Counter(map(describe, errors)).items()):
        print(f"  {text} (in {count})")
    return not differing and modules > 0


def describe(finding):
    lines = sorted({f"{Path(each['file']).name}:{each['line']}" for each in finding["accesses"]})
    return f"{finding['kind']} on {finding['location']} at {', '.join(lines)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("projects", nargs="*", metavar="PROJECT", help=", ".join(PROJECTS))
    parser.add_argument("--modes", default="cold,warm,xdist,explore", type=lambda text: text.split(","))
    parser.add_argument("--work", default=Path(tempfile.gettempdir(), "racecheck-projects"), type=Path)
    options = parser.parse_args()
    if unknown := {*options.projects} - PROJECTS.keys() | {*options.modes} - MODES.keys():
        parser.error(f"no such project or mode: {', '.join(sorted(unknown))}")
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it; tests need it.
    agree = True
    for name in options.projects or PROJECTS:
        home = install(name, options.work.resolve())
        run_suite(home, "plain", ["--collect-only"])  # so that the plain run has its caches too
        plain = run_suite(home, "plain")
        print(f"{name} plain: {dict(Counter(plain.outcomes.values()))}, {plain.cpu_seconds:.1f} s of CPU")
        agree &= "passed" in plain.outcomes.values()
        for mode in options.modes:
            agree &= compare(name, mode, plain, run_suite(home, mode))
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
