"""The import hook and the catching up on earlier imports. Both last, so each case has its own process."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

START = """
from racecheck.instrument.session import instrumenter
instrumenter.include()
"""
RACY_TEST = """
import threading
from shop import Cart

def test_race():
    cart = Cart()
    threads = [threading.Thread(target=cart.add) for _ in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]

def test_message():
    cart = Cart()
    assert cart.count == 7
"""
SHOP = """
class Cart:
    def __init__(self):
        self.count = 0

    def add(self):
        self.count += 1
"""


@pytest.fixture
def python(tmp_path):
    """Writes the files given by keyword, and runs Python among them."""

    def run(*arguments, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def passes(result):
    assert (result.returncode, result.stderr) == (0, "")
    return True


def test_no_pyc_is_written_or_changed(python, tmp_path):
    python("-c", "import shop", shop=SHOP, other=SHOP)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.pyc")}
    check = "import shop, other; assert instrumenter.is_instrumented(shop.Cart.add)"
    assert passes(python("-c", START + check))
    assert len(before) == 1
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.pyc")} == before


@pytest.mark.parametrize(
    "source",
    ["x = (1,\n", "def f():\n    nonlocal x\n", "x = {}\nx['k']\n", "# coding: nonsense\n"],
    ids=["parser", "compiler", "body", "encoding"],
)
def test_an_error_in_a_module_is_shown_as_without_racecheck(python, source):
    script = "import sys\nif sys.argv[1:]: import start\nimport broken"
    plain, hooked = python("main.py", main=script, start=START, broken=source), python("main.py", "hooked")
    assert "Error" in plain.stderr
    assert hooked.stderr == plain.stderr


def test_what_cannot_be_rewritten_runs_as_it_is_and_is_named(python):
    script = """
        from racecheck.instrument import compiling
        import long_chain
        compiling.rewrite = None
        import shop
        assert (long_chain.pick(299), shop.Cart().count) == (299, 0)
        assert instrumenter.is_instrumented(long_chain.pick)
        assert "shop" not in instrumenter.instrumented
        assert instrumenter.failed["shop"].startswith("racecheck failed to rewrite it: TypeError")
    """
    branches = "".join(f"    elif x.real == {n}: return {n}\n" for n in range(300))
    chain = f"def pick(x):\n    if x is None: pass\n{branches}"
    assert passes(python("-c", START + textwrap.dedent(script), shop=SHOP, long_chain=chain))


def test_other_ways_to_load_a_module(python):
    script = """
        import ast, importlib.machinery, importlib.util, inspect, runpy, shop, sys

        def load(name, loader=None):
            spec = importlib.util.spec_from_file_location(name, shop.__file__, loader=loader)
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
            return sys.modules[name]

        class Doubling(importlib.machinery.SourceFileLoader):
            def source_to_code(self, data, path, *args, **keywords):
                return compile(data.replace(b"= 0", b"= 2"), path, "exec")

        class Transforming(importlib.machinery.SourceFileLoader):
            def source_to_code(self, data, path, *args, **keywords):
                tree = ast.parse(data)
                tree.body[0].body[0].body[0].value.value = 2
                return compile(tree, path, "exec")

        class Executing(importlib.machinery.SourceFileLoader):
            def exec_module(self, module):
                exec(self.get_data(self.path), vars(module))

        assert type(shop.__loader__) is importlib.machinery.SourceFileLoader
        assert inspect.getsource(shop.Cart.add).strip().startswith("def add")
        assert instrumenter.is_instrumented(importlib.reload(shop).Cart.add)
        assert instrumenter.is_instrumented(load("by_path").Cart.add)
        assert instrumenter.is_instrumented(runpy.run_module("shop")["Cart"].add)
        for loader in (Doubling, Transforming):
            cart = load("doubled", loader("doubled", shop.__file__)).Cart()
            assert cart.count == 2 and instrumenter.is_instrumented(cart.add)
        load("executed", Executing("executed", shop.__file__))
        instrumenter.account_for_other_loaders()
        assert instrumenter.failed == {"executed": "it was loaded by an import hook of its own"}
    """
    assert passes(python("-c", START + textwrap.dedent(script), shop=SHOP))


def test_a_function_that_another_tool_compiles_is_named(python, tmp_path):
    """Numba is stood in for by the one function of it that racecheck relies on."""
    (tmp_path / "numba/core").mkdir(parents=True)
    (tmp_path / "numba/core/bytecode.py").write_text(
        "def get_code_object(function): return function.__code__"
    )
    script = """
        import inspect, shop
        from numba.core.bytecode import get_code_object

        plain = {}
        exec(compile(inspect.getsource(shop), shop.__file__, "exec"), plain)
        assert shop.Cart.add.__code__ != plain["Cart"].add.__code__
        assert get_code_object(shop.Cart.add) == plain["Cart"].add.__code__

        shop.Cart.__init__ = type(shop.Cart.add)(plain["Cart"].__init__.__code__, vars(shop))
        instrumenter.account_for_other_loaders()
        assert sorted(instrumenter.failed) == ["shop.Cart.__init__", "shop.Cart.add"]
    """
    assert passes(python("-c", START + textwrap.dedent(script), shop=SHOP))


def test_functions_that_exist_already_are_instrumented_in_place(python):
    early = """
        import functools

        def counter():
            count = 0
            def bump():
                nonlocal count
                count += 1
                return count
            return bump

        class Base:
            def name(self): return "base"

        class Child(Base):
            def name(self): return super().name() + self.__suffix
            __suffix = "!"
            size = property(lambda self: 1); twin = property(lambda self: 2)

        @functools.cache
        def cached(x=[]): return x.copy()

        bump, name = counter(), Child().name
    """
    script = """
        import early, edited, pathlib
        assert early.bump() == 1
        pathlib.Path("edited.py").write_text("def same(): return 1\\ndef changed(): return 3\\n")
        from racecheck.instrument.session import instrumenter
        instrumenter.include()
        child = early.Child
        functions = [early.bump, early.name, child.size.fget, early.cached.__wrapped__, early.counter()]
        assert all(map(instrumenter.is_instrumented, [*functions, edited.same]))
        assert (early.bump(), early.name(), child().size, child().twin) == (2, "base!", 1, 2)
        assert edited.changed() == 2
        assert instrumenter.failed == {"edited.changed": "its code differs from its source file"}
    """
    edited = "def same(): return 1\ndef changed(): return 2\n"
    assert passes(python("main.py", main=script, early=early, edited=edited))


def test_a_running_frame_makes_more_functions_that_are_caught_up_too(python):
    script = """
        from racecheck.instrument.session import instrumenter
        made = []
        for _ in range(3):
            instrumenter.include()
            instrumenter.include()
            assert all(map(instrumenter.is_instrumented, made))
            made.append(lambda: made)
            assert not instrumenter.is_instrumented(made[-1])
    """
    assert passes(python("main.py", main=script))


def test_a_module_that_asked_in_mid_import_is_caught_up_later(python):
    asking = f"def before(): pass\n{START}\ndef after(): pass\n"
    script = f"from asking import *\n{START}\nassert all(map(instrumenter.is_instrumented, [before, after]))"
    assert passes(python("-c", script, asking=asking))


@pytest.mark.parametrize("option", ["--import-mode=prepend", "--import-mode=importlib", "--assert=plain"])
def test_pytest_finds_the_race_and_keeps_its_messages(python, tmp_path, option):
    command = ["-m", "pytest", "-pracecheck", "--race", "--race-report=report.json", option]
    result = python(*command, shop=SHOP, test_shop=RACY_TEST, conftest="")
    report = json.loads((tmp_path / "report.json").read_text())
    assert [(each["kind"], each["location"]) for each in report["findings"]] == [
        ("lost-update", "Cart.count")
    ]
    assert {"conftest", "shop", "test_shop"} <= set(report["instrumented"])
    assert ("assert 0 == 7" in result.stdout) == (option != "--assert=plain")
    assert list(tmp_path.rglob("*.pyc")) == []


def test_modules_that_the_rewriter_itself_uses_can_be_included(python, tmp_path):
    test = "import colorsys, queue\ndef test_it(): assert queue.Queue().empty()"
    includes = ["--race-include=queue,ast,posixpath,color*"]
    result = python("-m", "pytest", "-pracecheck", "--race", "--race-report=r.json", *includes, test_it=test)
    assert passes(result)
    assert {"colorsys", "queue", "ast"} <= set(json.loads((tmp_path / "r.json").read_text())["instrumented"])


def test_programs_that_look_at_themselves_notice_nothing(python, tmp_path):
    folder, report = Path(__file__).with_name("transparent"), tmp_path / "report.json"
    cases = [each for each in folder.glob("test_*.py") if compiles(each)]
    alone = ["-pno:cacheprovider", f"--rootdir={folder}", f"--confcutdir={folder}", "-c", os.devnull]
    checking = ["-pracecheck", "--race", "--race-strict", f"--race-report={report}"]
    result = python("-m", "pytest", *alone, *checking, *map(str, cases))
    assert result.returncode == 0, result.stdout
    assert re.search(r"\b(\d+) of \1 tests started threads", result.stdout)
    assert {each.stem for each in cases} <= set(json.loads(report.read_text())["instrumented"])


def compiles(path):
    try:
        return compile(path.read_bytes(), path, "exec")
    except SyntaxError:  # It is for a newer Python.
        return None
