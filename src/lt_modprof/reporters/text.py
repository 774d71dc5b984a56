"""The text report."""

from collections.abc import Sequence

from lt_modprof.analysis.folding import fold, top
from lt_modprof.reporters.notes import clock_summary, heading, notes
from lt_modprof.reporters.operator_text import operator_table
from lt_modprof.reporters.terminal import RULE, count, ms, paragraph, printable, sections, share, size, table
from lt_modprof.schema import Finding, ModuleRow, ProfileData, label

_FINDINGS_IN_SUMMARY = 3
_MIN_SHARE_IN_SUMMARY = 0.01


def summary(profile: ProfileData, top_k: int) -> str:
    """What is printed when training ends."""
    costly = [f for f in profile.findings if f.cost_ms >= _MIN_SHARE_IN_SUMMARY * profile.wall_ms]
    return sections(_step_table(profile, top_k), _remarks(profile), _findings(costly[:_FINDINGS_IN_SUMMARY]))


def report(profile: ProfileData, top_k: int = 10) -> str:
    return sections(
        _step_table(profile, top_k),
        _remarks(profile),
        _findings(profile.findings),
        "" if profile.modules else operator_table(profile, profile.operators, top_k),
        _ranks(profile),
        _loader_ranges(profile, top_k),
        _memory(profile, top_k),
        _flops(profile, top_k),
    )


def _step_table(profile: ProfileData, top_k: int) -> str:
    phases, total = profile.phases, profile.phases.total_ms
    shown = top(profile.modules, top_k)
    names = {row.name for row in shown}
    rest = [row for row in fold(profile.modules) if row.name not in names and row.times.self_ms]
    has_fused = any(row.fused_ms for row in profile.modules)

    def modules_line(name: str, module_type: str, calls: str, rows: Sequence[ModuleRow]) -> list[str]:
        forward, both = sum(r.times.self_forward_ms for r in rows), sum(r.times.self_ms for r in rows)
        cells = [name, module_type, calls, ms(forward), ms(both - forward), ms(both), share(both, total)]
        return [*cells, ms(sum(r.fused_ms or 0.0 for r in rows) or None)] if has_fused else cells

    def line(
        name: str, value: float, forward: float | None = None, backward: float | None = None
    ) -> list[str]:
        return [name, "", "", ms(forward), ms(backward), ms(value), share(value, total)]

    graph = profile.totals.graph_cuda_ms or 0.0
    headers = ["module", "type", "calls", "forward", "backward", "self", "share", *["fused"] * has_fused]
    lines = []
    for row in shown:
        kind = row.type + (" [compiled]" if row.compiled else "")
        lines.append(modules_line(label(row.name), kind, count(row.calls), [row]))
        if profile.ranks:
            known = row.slowest_rank is not None
            lines[-1].append(f"{ms(row.slowest_rank_ms)} on {row.slowest_rank}" if known else "varies")
    if rest:
        lines.append(modules_line(f"({len(rest)} more)", "", "", rest))
    if profile.modules:
        lines.append(RULE)
        unattributed = (phases.unattributed_forward_ms, phases.unattributed_backward_ms)
        remainder = line("remainder", max(phases.remainder_ms - graph, 0.0), *unattributed)
    else:
        lines += [line("forward", phases.forward_ms), line("backward", phases.backward_ms)]
        remainder = line("remainder", max(phases.other_ms - graph, 0.0))
    if graph:
        lines.append(line("graph (phase unknown)", graph))
    lines.append(line("optimizer", phases.optimizer_ms))
    if phases.communication_ms:
        lines.append(line("communication", phases.communication_ms))
    lines += [
        line("data", phases.data_ms),
        remainder,
        line("total", total, phases.forward_ms, phases.backward_ms),
    ]
    if profile.ranks and shown:
        headers.append("slowest rank")
    if not profile.modules:
        phase_table = table(["phase", "time", "share"], [[cells[0], *cells[-2:]] for cells in lines])
        return f"{printable(heading(profile))}\n{phase_table}"
    return f"{printable(heading(profile))}\n{table(headers, lines, text_columns=2)}"


def _remarks(profile: ProfileData) -> str:
    totals = profile.totals
    remarks = [clock_summary(profile)]
    if totals.gpu_idle:
        remarks.append(f"GPU idle: {totals.gpu_idle.total_ms:,.2f} ms a step.")
    if totals.no_launch_cuda_ms:
        remarks.append(f"Not counted: {ms(totals.no_launch_cuda_ms)} ms a step with no launch in the trace.")
    if totals.communication_ms:
        remarks.append(
            f"Communication: {totals.communication_ms:,.2f} ms a step, of which "
            f"{totals.exposed_communication_ms:,.2f} ms is not hidden behind compute."
        )
    return "\n".join(map(paragraph, remarks + notes(profile)))


def _findings(findings: Sequence[Finding]) -> str:
    return "\n".join(paragraph(f"{f.code} ({f.cost_ms:,.2f} ms): {f.message}", first="* ") for f in findings)


def _ranks(profile: ProfileData) -> str:
    lines = []
    for row in profile.ranks:
        totals, phases = row.totals, row.totals.cuda or row.totals.cpu
        times = (totals.wall_ms, phases.forward_ms, phases.backward_ms, phases.optimizer_ms)
        waits = (totals.communication_ms, totals.exposed_communication_ms, totals.data_wait_ms)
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


def _memory(profile: ProfileData, top_k: int) -> str:
    rows = [row for row in fold(profile.modules) if row.allocated_bytes]
    rows.sort(key=lambda row: (-(row.held_bytes or 0), -(row.allocated_bytes or 0)))
    lines = [[label(row.name), size(row.allocated_bytes), size(row.held_bytes)] for row in rows[:top_k]]
    parts = [table(["memory in forward, with children", "allocated", "still held"], lines)] if lines else []
    if peak := profile.memory_peak:
        parts.append(paragraph(f"Peak: {size(peak.bytes)}, in {label(peak.module)} ({peak.phase})."))
    return "\n".join(parts)


def _flops(profile: ProfileData, top_k: int) -> str:
    rows = sorted((row for row in fold(profile.modules) if row.flops), key=lambda row: -(row.flops or 0))
    lines = [
        [label(row.name), f"{(row.flops or 0) / 1e9:,.3f}", f"{(row.flops_per_second or 0) / 1e9:,.1f}"]
        for row in rows[:top_k]
    ]
    return table(["FLOPs (partial: counted operators only)", "GFLOP", "GFLOP/s"], lines) if lines else ""
