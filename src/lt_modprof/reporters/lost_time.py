"""What bounds the step, who owns the GPU's idle time, and its kernels by kind, for all reports."""

from collections import defaultdict
from typing import NamedTuple

from lt_modprof.analysis.findings import straggler
from lt_modprof.analysis.step.account import account_parts, step_account, step_name
from lt_modprof.analysis.step.bound import find_bound, lost_ms
from lt_modprof.analysis.step.stages import stage_imbalance
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Bound, Finding, IdleCause, KernelKind, ProfileData
from lt_modprof.reporters.terminal import clipped, count, ms, share, table

CAUSES: dict[IdleCause, str] = {
    "data": "data",
    "preparation": "preparing the batch",
    "sync": "after a sync",
    "host": "slow host code",
    "launches": "small launches",
    "communication": "communication",
    "allocator": "allocation",
    "start_up": "start-up",
    "unrecorded": "unrecorded work",
}
KINDS: dict[KernelKind, str] = {
    "matmul": "matrix products",
    "convolution": "convolution",
    "attention": "attention",
    "elementwise": "elementwise",
    "reduction": "norms and reductions",
    "copy": "copies",
    "layout": "layout transposes",
    "communication": "communication",
    "other": "other",
}
_WAITS_FOR: dict[Bound, str] = {"host": "the host", "input": "input"}
_PARTS = {"data_wait": "data wait", "copy": "batch copy", "host": "host wait"}
_MIN_PART_SHARE = 0.01
_CAUSES_IN_A_LINE = 3
_MIN_CAUSE_SHARE = 0.05
_MIN_CAUSE_MS = 0.01
_NAME_LENGTH = 60


class IdleLine(NamedTuple):
    module: str | None  # folded
    place: str
    cause: IdleCause
    ms: float


def bound_sentence(profile: ProfileData) -> str:
    """Empty without an account, and for a CPU that just computes."""
    account, bound = step_account(profile), find_bound(profile)
    if account is None or not account.wall_ms:
        return ""

    def of_step(ms: float) -> str:
        return f"{ms / account.wall_ms:.0%} of {step_name(profile)}"

    if bound is None:
        unseen = f"What bounds the step is unknown: the window did not see {of_step(account.unexplained_ms)}."
        return unseen if account.unexplained_ms > account.wall_ms / 10 else ""
    if bound == "gpu":
        computes = f"the GPU, which computes for {of_step(account.compute_ms)}"
        if account.unrecorded_ms < _MIN_CAUSE_SHARE * account.wall_ms:
            return f"The step is bound by {computes}."
        unrecorded = account.unrecorded_ms / account.wall_ms
        return f"The step is probably bound by {computes} ({unrecorded:.0%} unrecorded)."
    if profile.device == "cpu" and bound == "host":
        return ""
    waits = f"the {'GPU' if profile.device == 'cuda' else 'CPU'} waits for it"
    lost = lost_ms(account)[bound]
    cause = _behind_communication(profile, lost) if bound == "communication" else _WAITS_FOR[bound]
    text = f"The step is bound by {cause}: {waits} {of_step(lost)}"
    is_preparation = bound == "input" and account.preparation_wait_ms > lost / 2
    return f"{text}, as the batch is prepared." if is_preparation else f"{text}."


def _behind_communication(profile: ProfileData, lost_ms: float) -> str:
    """A rank also sits in a collective while it waits for another."""
    if stages := stage_imbalance(profile):
        is_uneven = any(each.code == straggler.CODE for each in profile.findings)
        return f"the pipeline's slowest stage (rank {stages.slowest.rank})" if is_uneven else "the pipeline"
    if profile.run.pipeline_length > 1:
        return "the rest of the pipeline"
    if any(each.code == straggler.CODE and each.cost_ms > lost_ms / 2 for each in profile.findings):
        return f"the slowest rank ({straggler.latest_rank(profile).rank})"
    has_all_ranks = max(len(profile.ranks), 1) >= profile.run.world_size
    return "communication" if has_all_ranks else "communication, or by a slower rank"


def account_sentence(profile: ProfileData) -> str:
    """Empty if the step is all one part."""
    parts = sorted(account_parts(profile).items(), key=lambda item: -item[1])
    least_ms = _MIN_PART_SHARE * profile.wall_ms
    shown = [f"{_PARTS.get(name, name)} {figure(ms)}" for name, ms in parts if ms and ms >= least_ms]
    if len(shown) < 2:
        return ""
    rest_ms = sum(ms for _, ms in parts[len(shown) :])
    if rest_ms >= least_ms / 10:
        shown.append(f"the rest {figure(rest_ms, 2)}")
    return f"{step_name(profile).capitalize()} takes {figure(profile.wall_ms)} ms: {', '.join(shown)}."


def gain_text(finding: Finding) -> str:
    if finding.is_caveat or not finding.cost_ms:
        return ""
    return f"saves {'up to ' * finding.up_to}{finding.cost_ms:,.2f} ms"


def idle_sentence(profile: ProfileData) -> str:
    if profile.totals.gpu_idle is None:
        return ""
    total = profile.totals.gpu_idle.total_ms
    least = max(_MIN_CAUSE_SHARE * total, _MIN_CAUSE_MS)
    by_cause: dict[IdleCause, float] = defaultdict(float)
    for row in profile.idle:
        by_cause[row.cause] += row.ms
    ranked = sorted(by_cause.items(), key=lambda item: -item[1])[:_CAUSES_IN_A_LINE]
    parts = [f"{CAUSES[cause]} {value:,.2f}" for cause, value in ranked if value >= least]
    return f"GPU idle: {total:,.2f} ms a profiled step" + (f" ({', '.join(parts)})." if parts else ".")


def idle_lines(profile: ProfileData) -> list[IdleLine]:
    """By folded module, or by phase outside all modules. The largest first."""
    groups: dict[str | None, str] = {row.name: row.group for row in profile.modules}
    summed: dict[tuple[str | None, str, IdleCause], float] = defaultdict(float)
    for row in profile.idle:
        module = groups.get(row.module)
        outside = "(outside the model)" if row.phase == "other" else f"({row.phase} phase)"
        place = outside if module is None else profile.label(module)
        summed[module, place, row.cause] += row.ms
    return sorted((IdleLine(*key, value) for key, value in summed.items()), key=lambda line: -line.ms)


def idle_table(profile: ProfileData, top_k: int) -> str:
    lines, wall_ms = idle_lines(profile), profile.totals.wall_ms
    rows = [(clipped(line.place, _NAME_LENGTH), CAUSES[line.cause], line.ms) for line in lines[:top_k]]
    if rest := lines[top_k:]:
        rows.append((f"({len(rest)} more)", "", sum(line.ms for line in rest)))
    cells = [[place, cause, ms(value), share(value, wall_ms)] for place, cause, value in rows]
    return (
        table(["GPU idle, with the host in", "cause", "ms", "of profiled step"], cells, text_columns=2)
        if cells
        else ""
    )


def kind_table(profile: ProfileData) -> str:
    total = profile.phases.total_ms
    cells = [
        [KINDS[row.kind], count(row.calls), ms(row.ms), share(row.ms, total)] for row in profile.kernel_kinds
    ]
    return table(["kernels by kind", "calls", "ms", "share"], cells) if cells else ""
