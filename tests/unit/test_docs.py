"""The manual's links resolve, and it lists the whole public surface."""

import argparse
import inspect
import re
from pathlib import Path
from typing import get_args

import pytest

import lt_modprof
from lt_modprof import cli
from lt_modprof.analysis.findings import RULES
from lt_modprof.profiles import schema

PROJECT = Path(__file__).parents[2]
SOURCE = PROJECT / "src/lt_modprof"
PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted(PROJECT.glob("docs/*.md"))]


def text_of(path):
    return path.read_text(encoding="utf-8")


def prose(path):
    return re.sub(r"^```.*?^```", "", text_of(path), flags=re.DOTALL | re.MULTILINE)


def anchors(path):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\(([^)]+)\)", prose(page)):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            yield link, (page.parent / name).resolve() if name else page, anchor


def missing(names, *pages):
    """Those that no `code span` of these pages holds as a whole word."""
    assert names
    spans = " ".join(re.findall(r"`([^`]+)`", "".join(prose(PROJECT / "docs" / page) for page in pages)))
    return {name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", spans)}


def in_source(pattern, files="**/*.py"):
    return {found for path in SOURCE.glob(files) for found in re.findall(pattern, text_of(path))}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = [
        link
        for link, target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {target for _, target, _ in links(PAGES[0])}


def test_pages_that_the_code_names_exist():
    files = [
        path for folder in ("src", "benchmarks", "examples") for path in (PROJECT / folder).rglob("*.py")
    ]
    named = {name for path in files for name in re.findall(r"docs/\w+\.md", text_of(path))}
    assert named and not {name for name in named if not (PROJECT / name).exists()}


def test_names_and_arguments():
    names = set(lt_modprof.__all__)
    for name in ("ModuleProfiler", "profile", "load", "Alert"):
        names |= set(inspect.signature(getattr(lt_modprof, name)).parameters)
    methods = {name for name, member in vars(lt_modprof.Profile).items() if inspect.isfunction(member)}
    names |= {name for name in methods if not name.startswith("_")}
    assert not missing(names | in_source(r"LT_MODPROF_\w+"), "callback.md", "alerts.md")


def test_flags_and_their_choices():
    (commands,) = (
        each
        for each in cli._parser(list(cli._COMMANDS))._actions
        if isinstance(each, argparse._SubParsersAction)
    )
    actions = [each for command in commands.choices.values() for each in command._actions]
    words = {word for each in actions for word in (*each.option_strings, *(each.choices or ()))}
    assert not missing(words - {"-h", "--help"}, "cli.md", "run.md", "running.md")


def test_metric_keys():
    """Each key that the source spells, whatever stands for its variable parts."""
    documented = re.findall(r"`(modprof/[^`]+)`", prose(PROJECT / "docs/metrics.md"))
    keys = in_source(r'"(modprof/[^"]+[^"/])"', "reporters/metrics.py")
    patterns = {key: ".+".join(map(re.escape, re.split(r"\{.*?\}", key))) for key in keys}
    assert len(keys) > 10
    assert not [key for key in keys if not any(re.fullmatch(patterns[key], each) for each in documented)]
    assert not missing(get_args(schema.BudgetKind), "metrics.md")


def test_findings():
    codes = {rule.code for rule in RULES}
    page = prose(PROJECT / "docs/findings.md").partition("## When each finding appears")[2]
    assert codes and codes == set(re.findall(r"^\| `([a-z-]+)` \|", page, re.MULTILINE))


def test_fields_of_the_saved_profile():
    assert not missing(schema.ProfileData.__struct_fields__, "formats.md")


def test_the_changelog_begins_with_this_version():
    version = re.search(r'^version = "(.*)"', text_of(PROJECT / "pyproject.toml"), re.MULTILINE)[1]
    assert re.search(r"^## (\d.*)", text_of(PAGES[1]), re.MULTILINE)[1] == version
