"""The README shows what really happens, and the manual's links and option list are whole."""

import re
from pathlib import Path

import pytest

from racecheck import pytest_plugin
from support.projects import Project

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def block(start):
    return re.search(rf"```{re.escape(start)}\n(.*?)```", README, re.DOTALL)[1]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path).write({"test_hits.py": block("python")})


def test_the_race_report_in_the_readme(project):
    run = project.pytest("--race")
    # The first paragraph names the threads in the order in which they ran.
    heading, *paragraphs = block("console\n$ pytest --race").split("\n\n")
    assert all(run.says(" ".join(text.split())) for text in [heading.splitlines()[0], *paragraphs]), run


def test_the_token_in_the_readme_replays_the_schedule_shown(project):
    shown = block("console\n$ pytest --race-explore")
    run = project.pytest(*shown.split()[-2:])
    assert run.outcomes == {"test_hits": "failure"}, run
    assert run.says(" ".join(shown.partition("\n...")[0].split())), run


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_page_and_option_is_listed():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in README] == []
    reference = (ROOT / "docs/options.md").read_text(encoding="utf-8")
    options = {*pytest_plugin.SWITCHES, *pytest_plugin.LISTS, *pytest_plugin.VALUES}
    assert [name for name in options if f"`--{name.replace('_', '-')}" not in reference] == []
