"""Draws a report's blocks as text."""

import re
import textwrap
from collections.abc import Sequence

from msgspec.structs import replace

from lt_modprof.reporters.sections.blocks import Caption, Paragraph, Report, ReportBlock, Table
from lt_modprof.reporters.sections.diff_report import ModuleChangeTable
from lt_modprof.reporters.sections.run_budget import RunBudget
from lt_modprof.reporters.sections.step_table import ModuleTable
from lt_modprof.reporters.sections.values import printable
from lt_modprof.reporters.text.narrowing import (
    PREFIX_MARK,
    narrowed_modules,
    narrowed_names,
    narrowed_operators,
    shared_prefix,
    without_prefix,
)
from lt_modprof.reporters.text.terminal import RULE, WIDTH, paragraph, sections, table

_BUDGET_LINES = 3


def draw(report: Report) -> str:
    """Tables are as wide as they need to be."""
    return sections(*("\n".join(map(_block, section)) for section in _with_short_names(report)))


def draw_within_width(report: Report) -> str:
    """No line is wider than `WIDTH`."""
    prefix = _prefix(report)
    drawn = []
    for section in _with_short_names(report):
        drawn.append("\n".join(_block(_narrowed(block, prefix)) for block in section))
    lines = sections(*drawn).split("\n")
    # A name can be longer than a line.
    return "\n".join(textwrap.fill(line, WIDTH) if len(line) > WIDTH else line for line in lines)


def _prefix(report: Report) -> str:
    for section in report:
        for block in section:
            if isinstance(block, ModuleTable):
                return shared_prefix(block.modules)
    return ""


def _with_short_names(report: Report) -> Report:
    prefix = _prefix(report)
    shortened = []
    for section in report:
        blocks: list[ReportBlock] = []
        for block in section:
            if prefix and isinstance(block, ModuleTable):
                blocks.append(Caption(f"In names, {PREFIX_MARK} stands for {prefix}"))
                block = without_prefix(block, prefix)
            blocks.append(block)
        shortened.append(tuple(blocks))
    return tuple(shortened)


def _narrowed(block: ReportBlock, prefix: str) -> ReportBlock:
    if isinstance(block, ModuleTable):
        return narrowed_modules(block)
    if isinstance(block, Table):
        return narrowed_names(block)
    if isinstance(block, Paragraph) and prefix:
        # The dot at the prefix's end may also be a sentence's.
        return replace(block, text=re.sub(re.escape(prefix) + r"(?=\S)", PREFIX_MARK, block.text))
    return block


def _block(block: ReportBlock) -> str:
    if isinstance(block, Paragraph):
        return paragraph(block.text, block.marker)
    if isinstance(block, Caption):
        return printable(block.text)
    if isinstance(block, RunBudget):
        return _budget(block)
    if isinstance(block, Table):
        return _table(block)
    raise TypeError(f"no way to draw a {type(block).__name__} as text")


def _table(block: Table) -> str:
    if isinstance(block, ModuleChangeTable):
        block = narrowed_operators(block)
    rows = list(block.rows)
    if isinstance(block, ModuleTable):
        rows.insert(block.first_other_row, RULE)
    return table(block.columns, rows, block.text_columns, block.note_columns)


def _budget(budget: RunBudget) -> str:
    lines = _filled(budget.phrases())
    while len(lines) > _BUDGET_LINES:
        budget = budget.shorter()
        lines = _filled(budget.phrases())
    return "\n".join(lines)


def _filled(phrases: Sequence[str]) -> list[str]:
    """Lines break only between phrases."""
    lines = [phrases[0]]
    for phrase in phrases[1:]:
        if len(lines[-1]) + len(phrase) < WIDTH:
            lines[-1] += f" {phrase}"
        else:
            lines.append(phrase)
    return lines
