"""`--format markdown`, read back by a parser of GitHub's dialect."""

import re
from pathlib import Path

import pytest
from built_runs import noisy_window, printed, save_runs
from built_windows import BASE, made
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from lt_modprof.api import diff
from lt_modprof.reporters import markdown, text
from lt_modprof.reporters.sections.blocks import BULLET, Paragraph, table_of
from lt_modprof.reporters.sections.values import printable

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
NAMES = ["@team", "[a](/b) www.c", "<img src=x>", "a|b`c", "**b** #12 GH-3", ":tada: $x$", "</details>\n# h"]
# What GitHub acts on outside code, also where it was escaped.
ACTIVE = re.compile(r"[@#$<>\[\]*_~`\\&]|:\w+:|://|[a-z]\.[a-z]|GH-\d", re.IGNORECASE)
COMMANDS = [["report", "runs/5"], ["diff", "runs/0", "runs/5"], ["history", "runs"]]


def inline_parts(document):
    tokens = PARSER.parse(document)
    html = [token.content.strip() for token in tokens if token.type == "html_block"]
    assert html == ["<details><summary>Details</summary>", "</details>"]
    assert [token.type for token in tokens].count("heading_open") == 1
    assert not {"ordered_list_open", "blockquote_open", "code_block", "fence", "hr"} & {
        t.type for t in tokens
    }
    lines = [token.children for token in tokens if token.type == "inline"]
    for part in (part for line in lines for part in line):
        assert part.type == "code_inline" or (part.type == "text" and not ACTIVE.search(part.content)), part
    return ["".join(part.content for part in line) for line in lines]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_names_stay_text(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    save_runs(
        Path("runs"), [made([BASE | dict.fromkeys(NAMES, (9, 9 * (1 + run // 3)))] * 3) for run in range(6)]
    )
    shown = "\n".join(inline_parts(printed(capsys, *command, "--format", "markdown")))
    assert not [name for name in NAMES if printable(name) not in shown]


@given(
    st.lists(st.sampled_from([*"`|\\ ()[]!#*-+_.:1a@<>=&;\n", "www.", "``", "1. "]), min_size=1, max_size=12)
)
def test_any_text_is_shown_as_it_is(pieces):
    name = "".join(pieces)
    wanted = " ".join(printable(name).split())
    blocks = (Paragraph(name), Paragraph(name, BULLET), table_of(["a", "b"], [[name, "end"]]))
    shown = inline_parts(markdown._document("title", blocks, ()))
    if wanted:
        assert shown == ["title", wanted, wanted, "a", "b", wanted, "end"]


def test_an_ordinary_sentence_is_not_set_as_code():
    sentence = "2 of 8 runs don't record the batches' sizes (25%)."
    assert sentence in markdown._document("title", (Paragraph(sentence),), ())


def test_it_has_the_verdict_first_and_every_figure_of_the_text():
    before, after = noisy_window(0), noisy_window(1, head=2)
    pairs = [
        (markdown.profile_markdown(after, 10), text.report(after)),
        (markdown.diff_markdown(diff(before, after), 10), text.diff_report(diff(before, after))),
    ]
    for document, plain in pairs:
        assert set(re.findall(r"\d+\.\d+", plain)) <= set(re.findall(r"\d+\.\d+", document))
        assert len(document.partition("<details>")[0].splitlines()) < 12
    assert pairs[1][0].startswith("### Comparison: slower\n\n- head is up")


def test_it_stays_within_a_comments_limit():
    profile = made([{f"{'模块' * 200}{index}": (1, 2) for index in range(120)}] * 2)
    document = markdown.profile_markdown(profile, 1000)
    assert 50_000 < len(document.encode()) <= markdown.MAX_BYTES < 65_536
    assert inline_parts(document)[-1].startswith("The rest is left out")
