"""Runs the docs' examples: `ratelaw` lines in sh blocks, Python blocks, and blocks with a title, which are files."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from pipelines.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

EXECUTED_PAGE_NAMES = [
    "tutorial",
    "tables",
    "command-line",
    "python-api",
    "examples",
    "forecasts",
    "batch",
    "petab",
    "populations",
    "beyond-odes",
]


@pytest.mark.parametrize("name", EXECUTED_PAGE_NAMES)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")
    blocks = re.findall(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', page, re.MULTILINE | re.DOTALL)
    assert blocks
    variables = {}
    for language, title, text in blocks:
        if title:
            Path(title).write_text(text, encoding="utf-8")
        elif language == "python":
            exec(text, variables)
        elif language == "sh":
            for line in text.splitlines():
                outcome = CliRunner().invoke(main, shlex.split(line.removeprefix("ratelaw "), comments=True))
                assert outcome.exit_code == 0, f"{line}\n{outcome.output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_and_anchors_exist(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", prose):
        text = (page.parent / target if target else page).read_text(encoding="utf-8")
        headings = re.findall(r"^#+ (.+)", text, re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], target


def test_every_option_is_documented():
    page = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    commands = [*main.commands.values(), *main.commands["batch"].commands.values()]
    options = {name for command in commands for option in command.params for name in option.opts}
    assert {name for name in options if name.startswith("--") and name not in page} == set()
