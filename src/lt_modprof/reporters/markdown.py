"""The reports as GitHub's Markdown: a verdict, and then folded details."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from lt_modprof.profiles.schema import ProfileData
from lt_modprof.redaction import for_sharing
from lt_modprof.regression.diff import DiffData
from lt_modprof.regression.history.history_data import HistoryData
from lt_modprof.reporters.sections.advice import advice_for_summary, advice_section
from lt_modprof.reporters.sections.blocks import (
    BULLET,
    Caption,
    Paragraph,
    Report,
    ReportBlock,
    Section,
    Table,
    paragraphs,
)
from lt_modprof.reporters.sections.brief import brief_verdict
from lt_modprof.reporters.sections.diff_report import diff_notes, report_on_changes
from lt_modprof.reporters.sections.headline import model_name
from lt_modprof.reporters.sections.history_report import HistorySections
from lt_modprof.reporters.sections.module_groups import Grouping
from lt_modprof.reporters.sections.profile_report import profile_report
from lt_modprof.reporters.sections.run_budget import RunBudget
from lt_modprof.reporters.sections.values import clipped, printable

MAX_BYTES = 60_000  # a comment takes 65,536 characters, and the user may add some
_CUT_NOTE = "\nThe rest is left out, to stay within GitHub's limit.\n"
_LONGEST_WORD, _LONGEST_TEXT = 200, 2000
_VERDICT_ITEMS = 3
_SHORT_VERDICT = 6  # paragraphs
# GitHub finds mentions, links and emoji after it has undone any escapes, so only a code span is safe. These
# words and numbers need none.
_PLAIN_WORD = re.compile(
    r"\(?(?:[A-Za-z0-9]+(?:[-'][A-Za-z]+)*'?|[-+]?\d[\d,]*(?:\.\d+)?[%x]?)[).,;]{0,3}:?|[!?]"
)
_STARTS_A_LIST = re.compile(r"\d+[.)]")
_ENDING = re.compile(r"(?<=[\w)\]])[.,:;]\Z")


def profile_markdown(
    profile: ProfileData, top_k: int, notes: Sequence[str] = (), grouping: Grouping = None
) -> str:
    findings = advice_section(advice_for_summary(profile)[:_VERDICT_ITEMS])
    verdict = brief_verdict(profile) + paragraphs(notes) + findings
    return _document(f"Profile of {model_name(profile)}", verdict, profile_report(profile, top_k, grouping))


def diff_markdown(diff: DiffData, top_k: int, notes: Sequence[str] = ()) -> str:
    opening, *others = report_on_changes(diff, top_k)
    caveats = paragraphs(diff_notes(diff))  # another commit or precision is often the answer
    verdict = opening[:_SHORT_VERDICT] + caveats + paragraphs(notes)
    details = [section for section in others if section != caveats]
    return _document(f"Comparison: {diff.verdict}", verdict, (opening[_SHORT_VERDICT:], *details))


def history_markdown(history: HistoryData, top_k: int) -> str:
    sections = HistorySections(history)
    return _document(f"History: {history.verdict}", sections.verdict(), sections.details(top_k))


def _document(title: str, verdict: Section, details: Report) -> str:
    ending = "\n\n</details>\n"
    lines = [f"### {_inert(title)}", *_lines(verdict), "", "<details><summary>Details</summary>"]
    room = MAX_BYTES - len("\n".join([*lines, _CUT_NOTE, ending]).encode())
    for line in (line for section in details for line in _lines(section)):
        room -= len(line.encode()) + 1
        if room < 0:
            lines.append(_CUT_NOTE)
            break
        lines.append(line)
    return "\n".join(lines) + ending


def _lines(section: Section) -> Iterator[str]:
    is_in_list = False
    for block in section:
        is_item = isinstance(block, Paragraph) and block.marker == BULLET
        if not (is_item and is_in_list):
            yield ""
        is_in_list = is_item
        yield from _block(block)


def _block(block: ReportBlock) -> list[str]:
    if isinstance(block, Paragraph):
        return [f"- {_inert(block.text)}" if block.marker == BULLET else _inert(block.marker + block.text)]
    if isinstance(block, Caption):
        return [_inert(block.text)]
    if isinstance(block, RunBudget):
        return [_inert(" ".join(block.phrases()))]
    if isinstance(block, Table):
        numbers = len(block.columns) - block.text_columns - block.note_columns
        rule = [":--"] * block.text_columns + ["--:"] * numbers + [":--"] * block.note_columns
        return [_row(block.columns), f"|{'|'.join(rule)}|", *map(_row, block.rows)]
    raise TypeError(f"no way to draw a {type(block).__name__} as Markdown")


def _row(cells: Sequence[str]) -> str:
    escaped = (_inert(cell).replace("|", "\\|") for cell in cells)
    return f"| {' | '.join(escaped)} |"


def _inert(text: str) -> str:
    """One line that shows this text, and does nothing else."""
    words = [clipped(word, _LONGEST_WORD) for word in printable(for_sharing(text)).split()]
    words = clipped(" ".join(words), _LONGEST_TEXT).split()
    is_plain = [bool(_PLAIN_WORD.fullmatch(word)) for word in words]
    if words and _STARTS_A_LIST.fullmatch(words[0]):
        is_plain[0] = False
    parts = []
    for plain, group in groupby(zip(is_plain, words, strict=True), lambda pair: pair[0]):
        joined = " ".join(word for _, word in group)
        parts.append(joined if plain else _code(joined))
    return " ".join(parts)


def _code(text: str) -> str:
    inner = _ENDING.sub("", text)  # the sentence's own punctuation stays outside
    fence = "`" * (max(map(len, re.findall("`+", inner)), default=0) + 1)
    padding = " " if "`" in inner else ""
    return f"{fence}{padding}{inner}{padding}{fence}{text[len(inner) :]}"
