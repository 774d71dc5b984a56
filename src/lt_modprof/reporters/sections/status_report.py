"""One screen on a job that is running, or was."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

from lt_modprof.analysis.ranks.stragglers import describe_straggler
from lt_modprof.profiles.job_status import JobStatus, NewestWindow, RankStatus
from lt_modprof.profiles.labels import figure, label
from lt_modprof.reporters.sections.blocks import (
    BULLET,
    Caption,
    Paragraph,
    Report,
    Section,
    paragraphs,
    report_of,
    table_of,
    without_empty_columns,
)
from lt_modprof.reporters.sections.job_words import job_sentences, state_sentence
from lt_modprof.reporters.sections.stall_words import place_of
from lt_modprof.reporters.sections.values import clipped, cut_off, duration, ms, share, size

_RANKS = 8
_MODULES = 6
_ALERTS = 2
_STACK_LINES = 8
_LINE = 96
_LATE_STEP = 3  # times the usual one
_WHY = {"slowdown": ", for the slowdown", "capture": ", on demand", "confirmation": ", to confirm"}


def status_report(status: JobStatus, now: float, other_jobs: int = 0) -> Report:
    stalled = _most_telling(status.ranks)
    late = describe_straggler(status.straggler) if status.straggler else ""
    others = f"The folder holds {other_jobs + 1} jobs, and this is {status.run_id}." if other_jobs else ""
    alerts = [cut_off(f"Alert at step {each.step}: {each.message}", 2 * _LINE - 10) for each in status.alerts]
    return report_of(
        paragraphs([_progress(status, now), _pace(status), *job_sentences(status.facts()), late, others]),
        _stack(stalled) if stalled else _modules(status.window, now),
        paragraphs(alerts[-_ALERTS:], BULLET),
        _ranks(status),
    )


def _progress(status: JobStatus, now: float) -> str:
    sentences = [state_sentence(status.facts())]
    first, step_ms = status.ranks[0], _mean([each.step_ms for each in status.ranks])
    if first.epoch is not None:
        sentences.append(f"Epoch {first.epoch}.")
    usual_s = _LATE_STEP * (step_ms or 0.0) / 1e3 if first.phase == "training" else 0.0
    if status.state == "running" and first.since_step_s > max(status.interval_s, usual_s):
        sentences.append(f"Now: {first.phase}, {duration(first.since_step_s)} after the last step.")
    if status.last_step and status.step < status.last_step and status.state != "finished":
        sentences.append(f"{status.step / status.last_step:.0%} of {status.last_step:,} steps are done.")
        if status.state == "running" and step_ms:
            left_s = (status.last_step - status.step) * step_ms / 1e3
            sentences.append(f"The rest take {duration(left_s)} at this pace.")
    sentences.append(f"Updated {duration(max(now - status.updated_at, 0.0))} ago.")
    return " ".join(sentences)


def _pace(status: JobStatus) -> str:
    ranks, sentences = status.ranks, []
    if step_ms := _mean([each.step_ms for each in ranks]):
        when = "now" if status.state == "running" else "lately"
        earlier = f", {figure(status.earlier_step_ms)} ms earlier" if status.earlier_step_ms else ""
        sentences.append(f"A step: {figure(step_ms)} ms {when}{earlier}.")
    if (wait_ms := _mean([each.data_wait_ms for each in ranks])) is not None:
        sentences.append(f"Data wait {wait_ms:,.2f} ms.")
    rates = {
        "samples": [each.samples_per_s for each in ranks],
        "tokens": [each.tokens_per_s for each in ranks],
    }
    if known := [f"{figure(rate)} {unit}/s" for unit, each in rates.items() if (rate := _mean(each))]:
        sentences.append(" and ".join(known) + (" on each rank." if status.world_size > 1 else "."))
    memory = {
        "GPU peak": max(each.gpu_peak_bytes or 0 for each in ranks),
        "host": max(each.host_bytes or 0 for each in ranks),
    }
    if known := [f"{name} {size(amount)}" for name, amount in memory.items() if amount]:
        sentences.append(f"Memory{' of the fullest' if len(ranks) > 1 else ''}: {', '.join(known)}.")
    return " ".join(sentences)


def _modules(window: NewestWindow | None, now: float) -> Section:
    if window is None:
        return (Paragraph("No window has been recorded yet."),)
    age = duration(max(now - window.ended_at, 0.0))
    why = _WHY.get(window.reason or "", "")
    rows = [
        (
            clipped(label(row.name), 56),
            clipped(row.type, 22),
            ms(row.self_ms),
            share(row.self_ms, window.total_ms),
        )
        for row in window.modules[:_MODULES]
    ]
    caption = f"{window.device.upper()} ms per step (window from step {window.step}{why}, {age} ago)"
    return Caption(caption), table_of(["module", "type", "self", "share"], rows, text_columns=2)


def _most_telling(ranks: Sequence[RankStatus]) -> RankStatus | None:
    return min(
        (each for each in ranks if each.stack), key=lambda each: bool(each.in_collective), default=None
    )


def _stack(rank: RankStatus) -> Section:
    lines = [Caption(f"  {clipped(line, _LINE)}") for line in (rank.stack or ())[-_STACK_LINES:]]
    return Caption(f"The stack of rank {rank.rank}, innermost call last:"), *lines


def _ranks(status: JobStatus) -> Section:
    if status.world_size == 1:
        return ()
    shown = status.ranks if len(status.ranks) <= _RANKS else _outliers(status)
    rows = [
        (
            str(each.rank),
            clipped(each.host, 14),
            each.state,
            f"{each.step:,}",
            *("" if value is None else f"{value:,.2f}" for value in (each.step_ms, each.data_wait_ms)),
            size(each.gpu_peak_bytes),
            clipped(_remark(each), 26),
        )
        for each in shown
    ]
    columns = ["rank", "host", "state", "step", "step ms", "data wait", "GPU peak", ""]
    table = without_empty_columns(table_of(columns, rows, text_columns=3, note_columns=1))
    if len(shown) == status.world_size:
        return (table,)
    counts = Counter[str](each.state for each in status.ranks)
    counts["not heard from"] = status.world_size - len(status.ranks)
    states = ", ".join(f"{count:,} {state}" for state, count in counts.most_common() if count)
    outliers = " These stand out:" if len(shown) < len(status.ranks) else ""
    return Caption(f"{status.world_size:,} ranks: {states}.{outliers}"), table


def _remark(rank: RankStatus) -> str:
    if rank.in_collective:
        return "waits in a collective"
    if rank.state == "stalled":
        return place_of(rank)
    return rank.error or ("" if rank.phase == "training" else rank.phase)


def _outliers(status: JobStatus) -> list[RankStatus]:
    """Those in a rare state, the straggler, and the extreme of each figure."""
    ranks = status.ranks
    kinds = Counter((each.state, each.in_collective, each.error) for each in ranks)
    by_rarity = sorted(ranks, key=lambda each: kinds[each.state, each.in_collective, each.error])
    commonest = max(kinds.values())
    rare = [each for each in by_rarity if kinds[each.state, each.in_collective, each.error] < commonest]
    figures: list[Callable[[RankStatus], float | None]] = [
        lambda each: status.straggler is not None and status.straggler.rank == each.rank,
        lambda each: each.data_wait_ms,
        lambda each: each.step_ms,
        lambda each: each.gpu_peak_bytes,
    ]
    extremes = [max(ranks, key=lambda each, of=of: of(each) or 0.0) for of in figures]  # type: ignore[misc]
    chosen = {each.rank: each for each in [*rare[: _RANKS - len(extremes)], *extremes]}
    return list(chosen.values())


def _mean(values: Sequence[float | None]) -> float | None:
    known = [each for each in values if each is not None]
    return fmean(known) if known else None
