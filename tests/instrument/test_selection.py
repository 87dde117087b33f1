"""Which modules count as the project's own, and what includes and excludes match."""

import json
import os
import threading

import pytest

import racecheck
from racecheck.instrument.selection import Selection


@pytest.fixture
def root(tmp_path):
    """Its name means something else as a glob."""
    folder = tmp_path / "shop [old] é"
    folder.mkdir()
    return folder


def chosen(selection, folder, relative):
    name = relative.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    return selection.selects(name, str(folder / relative))


def install(folder, package, source=None):
    """Leaves the records that pip would."""
    info = folder / f"{package}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "RECORD").write_text(f"{package}/__init__.py,,\n{package}_tool.py,,\n")
    if source:
        (info / "direct_url.json").write_text(json.dumps({"url": source.as_uri()}))
    return folder


@pytest.mark.parametrize("place", ["", "src", "tests", "../sibling/src"])
def test_source_trees_and_editable_installs_are_own(root, place):
    assert chosen(Selection(root), (root / place).resolve(), "shop/cart.py")


@pytest.mark.parametrize("place", [".venv/lib/python3/site-packages", "../usr/dist-packages", "vendor"])
def test_dependencies_are_not_own_wherever_they_are(root, place):
    folder = install((root / place).resolve(), "requests")
    assert not chosen(Selection(root), folder, "requests/__init__.py")
    assert chosen(Selection(root, ["requests"]), folder, "requests/api.py")


@pytest.mark.parametrize("built_from", ["", ".tox/dist/shop-1.0.tar.gz", ".."])
def test_an_install_built_from_the_project_is_own(root, built_from):
    folder = install(root.parent / "site-packages", "shop", (root / built_from).resolve())
    install(folder, "other", root.parent / "other")
    selection = Selection(root)
    assert chosen(selection, folder, "shop/cart.py") and chosen(selection, folder, "shop_tool.py")
    assert not chosen(selection, folder, "other/__init__.py")


@pytest.mark.parametrize("layout", ["shop/__init__.py", "src/shop/__init__.py", "src/shop.py"])
def test_an_install_from_a_wheel_is_known_by_the_source_tree(root, layout):
    (root / layout).parent.mkdir(parents=True)
    (root / layout).touch()
    assert chosen(Selection(root), install(root.parent / "site-packages", "shop"), "shop/__init__.py")


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pyproject.toml", '\ufeff[project]\r\nname = "Acme.Billing"'),
        ("pyproject.toml", '[tool.poetry]\nname = "acme-billing"'),
        ("setup.cfg", "[metadata]\nname = acme-billing"),
        ("src/acme/billing/__init__.py", ""),
    ],
)
def test_a_wheel_built_elsewhere_is_own_but_not_the_rest_of_its_namespace(root, file, text):
    (root / file).parent.mkdir(parents=True, exist_ok=True)
    (root / file).write_text(text, encoding="utf-8")
    folder = install(root.parent / "site-packages", "acme_billing", root.parent / "artefacts")
    (folder / "acme_billing-1.0.dist-info/RECORD").write_text("acme/billing/__init__.py,,\n")
    assert chosen(Selection(root), folder, "acme/billing/invoices.py")
    assert not chosen(Selection(root), folder, "acme/shipping/__init__.py")


@pytest.mark.parametrize("record", ["", "[]", "{}", '{"url": 3}', "null"])
def test_a_damaged_install_record_is_passed_over(root, record):
    folder = install(root.parent / "site-packages", "shop")
    (folder / "shop-1.0.dist-info/direct_url.json").write_text(record)
    assert not chosen(Selection(root), folder, "shop/cart.py")


def test_the_standard_library_is_left_out_unless_asked_for(root):
    assert not Selection(root).selects("json", json.__file__)
    assert Selection(root, ["json"]).selects("json", json.__file__)


@pytest.mark.parametrize("module", [threading, racecheck])
def test_what_the_hooks_stand_on_is_never_chosen(root, module):
    assert not Selection(root, ["*"]).selects(module.__name__, module.__file__)


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        *[(each, True) for each in ("my_shop", "my-shop", "my_shop.cart", "my_*", "*.cart", "my_[s]hop")],
        *[(each, True) for each in ("src/", "./src", "src/my_shop/*.py", "cart.py", "*/my_shop/*")],
        *[(each, False) for each in ("my", "shop", "my_shop.car", "art.py", "tests/", "src/my")],
    ],
)
def test_patterns(root, pattern, matches):
    assert chosen(Selection(root, excludes=[pattern]), root / "src", "my_shop/cart.py") != matches
    including = Selection(root, [pattern])
    chosen(including, root / "src", "my_shop/cart.py")
    assert including.unmatched() == ([] if matches else [pattern])


def test_an_exclude_beats_an_include(root):
    selection, folder = Selection(root, ["shop"], ["shop.vendor"]), root / "site-packages"
    assert chosen(selection, folder, "shop/cart.py") and not chosen(selection, folder, "shop/vendor/six.py")


def test_a_link_into_an_installation_is_not_own(root):
    os.symlink(install(root.parent / "site-packages", "six"), root / "libs")
    assert not chosen(Selection(root), root / "libs", "six.py")
