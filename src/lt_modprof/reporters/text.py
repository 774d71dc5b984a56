"""The text report, and the summary that is its first screen."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lt_modprof.profiles.folding import top
from lt_modprof.profiles.schema import CallbackRow, Finding, ProfileData
from lt_modprof.reporters.budget_text import budget_lines
from lt_modprof.reporters.efficiency_text import efficiency_table
from lt_modprof.reporters.lost_time import (
    account_sentence,
    bound_sentence,
    gain_text,
    idle_sentence,
    idle_table,
    kind_table,
)
from lt_modprof.reporters.memory_text import memory_report, run_peak
from lt_modprof.reporters.notes import clock_summary, heading, notes
from lt_modprof.reporters.operator_text import operator_table
from lt_modprof.reporters.range_text import host_time_of, range_line, range_table
from lt_modprof.reporters.step_table import PREFIX_MARK, module_table, phase_table, shared_prefix
from lt_modprof.reporters.terminal import WIDTH, count, ms, paragraph, printable, sections, table

SCREEN_LINES = 40
_USUAL_TOP_K = 10
_MIN_SHARE_IN_SUMMARY = 0.01
_MIN_CALLBACK_SHARE = 0.001


@dataclass(frozen=True)
class _Limits:
    """How many of each the summary shows."""

    modules: int
    callbacks: int = 4
    ranges: int = 3
    findings: int = 3
    notes: int = 10


# What a summary that is too long gives up, in order, and how many of each it keeps.
_CUTS = (("modules", 6), ("callbacks", 2), ("ranges", 2), ("findings", 2), ("notes", 2), ("modules", 4))
_LAST_CUTS = (("findings", 1), ("notes", 0), ("modules", 3), ("findings", 0))


def summary(profile: ProfileData, top_k: int) -> str:
    """What is printed when training ends. It fits one screen, unless `top_k` asks for more rows."""
    extra = max(top_k - _USUAL_TOP_K, 0)
    text = ""
    for limits in _ever_shorter(_Limits(modules=top_k), extra):
        text = _summary(profile, limits)
        if text.count("\n") < SCREEN_LINES + extra:
            break
    return text


def report(profile: ProfileData, top_k: int = 10) -> str:
    callbacks = _callbacks(profile, _MIN_CALLBACK_SHARE)
    return sections(
        budget_lines(profile),
        _step(profile, top_k, callbacks, _prefix(profile, top_k)),
        _remarks(profile, callbacks, notes(profile)),
        _findings(profile.findings),
        idle_table(profile, top_k),
        kind_table(profile),
        range_table(profile, profile.ranges, top_k)
        if profile.modules
        else operator_table(profile, profile.operators, top_k),
        _ranks(profile),
        _loader_ranges(profile, top_k),
        memory_report(profile, top_k),
        efficiency_table(profile, top_k),
    )


def _ever_shorter(limits: _Limits, extra_modules: int) -> Iterator[_Limits]:
    yield limits
    for name, least in (*_CUTS, *_LAST_CUTS):
        while getattr(limits, name) > least + (extra_modules if name == "modules" else 0):
            limits = replace(limits, **{name: getattr(limits, name) - 1})
            yield limits


def _summary(profile: ProfileData, limits: _Limits) -> str:
    callbacks = _callbacks(profile, _MIN_SHARE_IN_SUMMARY)[: limits.callbacks]
    prefix = _prefix(profile, limits.modules)

    def shortened(sentence: str) -> str:
        return sentence.replace(prefix, PREFIX_MARK) if prefix else sentence

    all_notes = list(map(shortened, notes(profile)))
    caveats = [f for f in profile.findings if f.is_caveat]
    least_ms = _MIN_SHARE_IN_SUMMARY * profile.wall_ms
    gains = [f for f in profile.findings if f.cost_ms >= least_ms and not f.is_caveat]
    costly = caveats[:1] + gains + caveats[1:]  # a caveat qualifies every figure
    findings = [paragraph(shortened(_finding(finding)), first="* ") for finding in costly[: limits.findings]]
    left_out = {"finding": len(costly) - limits.findings, "note": len(all_notes) - limits.notes}
    if more := [f"{n} more {what}{'s' * (n > 1)}" for what, n in left_out.items() if n > 0]:
        findings.append(f"The report has {' and '.join(more)}.")
    ranges = range_line(profile, limits.ranges) if profile.modules else ""
    text = sections(
        budget_lines(profile),
        _step(profile, limits.modules, callbacks, prefix, WIDTH),
        "\n".join(filter(None, [ranges, _remarks(profile, callbacks, all_notes[: limits.notes])])),
        "\n".join(findings),
    )
    # A name can be longer than a line.
    return "\n".join(textwrap.fill(line, WIDTH) if len(line) > WIDTH else line for line in text.split("\n"))


def _callbacks(profile: ProfileData, min_share: float) -> list[CallbackRow]:
    """Those that take this share of the step on either device, costliest first."""

    def step_share(row: CallbackRow) -> float:
        return max(row.cpu_ms, row.ms) / (profile.totals.wall_ms or 1.0)

    return sorted(
        (row for row in profile.callbacks if step_share(row) >= min_share), key=step_share, reverse=True
    )


def _prefix(profile: ProfileData, top_k: int) -> str:
    return shared_prefix(row.name for row in top(profile.modules, top_k))


def _step(
    profile: ProfileData, top_k: int, callbacks: Sequence[CallbackRow], prefix: str, width: int | None = None
) -> str:
    if profile.modules:
        tables = module_table(profile, top_k, callbacks, prefix, width)
    else:
        tables = sections(range_table(profile, profile.ranges, top_k, width), phase_table(profile, callbacks))
    legend = f"\nIn names, {PREFIX_MARK} stands for {printable(prefix)}" if prefix else ""
    verdict = paragraph(bound_sentence(profile))
    return "\n".join(filter(None, [verdict, printable(heading(profile)) + legend, tables]))


def _remarks(profile: ProfileData, callbacks: Sequence[CallbackRow], shown_notes: Sequence[str]) -> str:
    totals = profile.totals
    remarks = [account_sentence(profile), clock_summary(profile), run_peak(profile)]
    if profile.device == "cuda":
        remarks.insert(0, host_time_of(callbacks))
    remarks.append(idle_sentence(profile))
    if totals.no_launch_cuda_ms:
        remarks.append(f"Not counted: {ms(totals.no_launch_cuda_ms)} ms a step with no launch in the trace.")
    if totals.communication_ms:
        remarks.append(
            f"Communication: {totals.communication_ms:,.2f} ms a profiled step, of which "
            f"{totals.exposed_communication_ms:,.2f} ms is not hidden behind compute."
        )
    return "\n".join(map(paragraph, filter(None, [*remarks, *shown_notes])))


def _findings(findings: Sequence[Finding]) -> str:
    return "\n".join(paragraph(_finding(finding), first="* ") for finding in findings)


def _finding(finding: Finding) -> str:
    cost = f" ({gain})" if (gain := gain_text(finding)) else ""
    return f"{finding.code}{cost}: {finding.message}"


def _ranks(profile: ProfileData) -> str:
    lines = []
    for row in profile.ranks:
        totals, phases = row.totals, row.totals.cuda or row.totals.cpu
        times = (totals.wall_ms, phases.forward_ms, phases.backward_ms, phases.optimizer_ms)
        waits = (totals.communication_ms, totals.exposed_communication_ms, totals.lost_to_fetches_ms)
        lines.append([str(row.rank), *map(ms, times + waits)])
    headers = ["rank", "wall", "forward", "backward", "optimizer", "communication", "exposed", "data wait"]
    return table(headers, lines) if lines else ""


def _loader_ranges(profile: ProfileData, top_k: int) -> str:
    lines = [
        [
            r.name,
            "training process" if r.loader is None else f"loader {r.loader} workers",
            count(r.calls),
            ms(r.ms),
        ]
        for r in profile.loader_ranges[:top_k]
    ]
    return table(["data loading", "where", "calls", "ms per batch"], lines, text_columns=2) if lines else ""
