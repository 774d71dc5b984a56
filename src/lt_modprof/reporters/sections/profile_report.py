"""The report of a profile, and its summary: which sections they have, and in what order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lt_modprof.profiles.schema import CallbackRow, ProfileData
from lt_modprof.reporters.sections.advice import advice, advice_for_summary, advice_section
from lt_modprof.reporters.sections.blocks import Caption, Report, Section, headed, paragraphs, report_of
from lt_modprof.reporters.sections.flop_rates import flop_rates
from lt_modprof.reporters.sections.headline import heading
from lt_modprof.reporters.sections.job_words import state_sentence
from lt_modprof.reporters.sections.lost_time import idle_table, kind_table
from lt_modprof.reporters.sections.memory_use import memory_sections
from lt_modprof.reporters.sections.module_groups import Grouping
from lt_modprof.reporters.sections.notes import notes
from lt_modprof.reporters.sections.operator_tables import operator_sections
from lt_modprof.reporters.sections.rank_times import rank_table
from lt_modprof.reporters.sections.run_budget import run_budget
from lt_modprof.reporters.sections.step_remarks import remarks_on_table
from lt_modprof.reporters.sections.step_table import grouped_table, hint_on_rest, phase_table
from lt_modprof.reporters.sections.user_ranges import (
    costly_callbacks,
    loader_table,
    range_sentence,
    range_table,
)
from lt_modprof.reporters.sections.verdict import bound_sentence

_MIN_BUDGET_SHARE = 0.01
_MIN_CALLBACK_SHARE = 0.001
_MIN_CALLBACK_SHARE_IN_SUMMARY = 0.01
# What a summary that is too long gives up, in order, and how many of each it keeps.
_CUTS = (
    ("modules", 6),
    ("callbacks", 2),
    ("ranges", 2),
    ("findings", 2),
    ("notes", 2),
    ("modules", 4),
    ("findings", 1),
    ("notes", 0),
    ("modules", 3),
    ("findings", 0),
)


@dataclass(frozen=True)
class _SummaryLimits:
    """How many of each the summary shows."""

    modules: int
    callbacks: int = 4
    ranges: int = 3
    findings: int = 3
    notes: int = 10


def profile_report(profile: ProfileData, top_k: int, grouping: Grouping = None) -> Report:
    callbacks = costly_callbacks(profile, _MIN_CALLBACK_SHARE)
    hint = hint_on_rest(profile, top_k) if grouping is None else ""
    if profile.modules:
        details: Report = (range_table(profile, profile.ranges, top_k),)
    else:
        details = operator_sections(profile, profile.operators, top_k)
    return report_of(
        _budget(profile) + paragraphs([state_sentence(profile.job)]),
        *_step(profile, top_k, callbacks, grouping),
        paragraphs([hint, *remarks_on_table(profile, callbacks), *notes(profile)]),
        advice_section(advice(profile)),
        idle_table(profile, top_k),
        kind_table(profile),
        *details,
        rank_table(profile),
        loader_table(profile, top_k),
        *memory_sections(profile, top_k),
        flop_rates(profile, top_k),
    )


def summaries(profile: ProfileData, top_k: int, extra_modules: int) -> Iterator[Report]:
    """Ever shorter ones, for a renderer to take the first that fits. It has room for `extra_modules`."""
    limits = _SummaryLimits(modules=top_k)
    yield _summary(profile, limits)
    for name, least in _CUTS:
        if name == "modules":
            least += extra_modules
        while getattr(limits, name) > least:
            limits = replace(limits, **{name: getattr(limits, name) - 1})
            yield _summary(profile, limits)


def _summary(profile: ProfileData, limits: _SummaryLimits) -> Report:
    callbacks = costly_callbacks(profile, _MIN_CALLBACK_SHARE_IN_SUMMARY)[: limits.callbacks]
    all_notes = notes(profile)
    findings = advice_for_summary(profile)
    ranges = range_sentence(profile, limits.ranges) if profile.modules else ""
    more = _left_out(len(findings) - limits.findings, len(all_notes) - limits.notes)
    return report_of(
        _budget(profile),
        *_step(profile, limits.modules, callbacks),
        paragraphs([ranges, *remarks_on_table(profile, callbacks), *all_notes[: limits.notes]]),
        advice_section(findings[: limits.findings]) + paragraphs([more]),
    )


def _left_out(finding_count: int, note_count: int) -> str:
    parts = []
    for number, what in ((finding_count, "finding"), (note_count, "note")):
        if number == 1:
            parts.append(f"1 more {what}")
        elif number > 1:
            parts.append(f"{number} more {what}s")
    return f"The report has {' and '.join(parts)}." if parts else ""


def _budget(profile: ProfileData) -> Section:
    budget = run_budget(profile, _MIN_BUDGET_SHARE)
    return () if budget is None else (budget,)


def _step(
    profile: ProfileData, top_k: int, callbacks: Sequence[CallbackRow], grouping: Grouping = None
) -> Report:
    if profile.modules:
        tables = report_of(grouped_table(profile, top_k, callbacks, grouping))
    else:
        tables = report_of(range_table(profile, profile.ranges, top_k), phase_table(profile, callbacks))
    return headed((*paragraphs([bound_sentence(profile)]), Caption(heading(profile))), tables)
