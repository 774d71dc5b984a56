"""What bounds the step, and which rank holds the others up."""

from lt_modprof.analysis.findings import straggler
from lt_modprof.analysis.step.account import step_name
from lt_modprof.analysis.step.bound import lost_ms
from lt_modprof.analysis.step.stages import stage_imbalance
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.reporters.sections.values import DEVICE_NAMES

_MIN_UNSEEN_SHARE = 0.1
_MIN_UNRECORDED_SHARE = 0.05


def slow_rank(profile: ProfileData, min_cost_ms: float = 0.0) -> int | None:
    """The one that the others wait for, if that costs more than this."""
    for finding in profile.findings:
        if finding.code == straggler.CODE and finding.cost_ms > min_cost_ms:
            return straggler.slowest_rank(profile)
    return None


def bound_sentence(profile: ProfileData) -> str:
    """Empty without an account, and for a CPU that just computes."""
    account, bound = profile.account, profile.bound
    if account is None or not account.wall_ms:
        return ""

    def of_step(ms: float) -> str:
        return f"{ms / account.wall_ms:.0%} of {step_name(profile)}"

    if bound is None:
        if account.unexplained_ms <= _MIN_UNSEEN_SHARE * account.wall_ms:
            return ""
        return f"What bounds the step is unknown: the window did not see {of_step(account.unexplained_ms)}."
    if bound == "gpu":
        computes = f"the GPU, which computes for {of_step(account.compute_ms)}"
        if account.unrecorded_ms < _MIN_UNRECORDED_SHARE * account.wall_ms:
            return f"The step is bound by {computes}."
        unrecorded = account.unrecorded_ms / account.wall_ms
        return f"The step is probably bound by {computes} ({unrecorded:.0%} unrecorded)."
    if profile.device == "cpu" and bound == "host":
        return ""
    lost = lost_ms(account)[bound]
    waits = f"the {DEVICE_NAMES[profile.device]} waits for it {of_step(lost)}"
    if bound == "host":
        return f"The step is bound by the host: {waits}."
    if bound == "communication":
        return f"The step is bound by {_behind_communication(profile, lost)}: {waits}."
    if account.preparation_wait_ms > lost / 2:
        return f"The step is bound by input: {waits}, as the batch is prepared."
    return f"The step is bound by input: {waits}."


def _behind_communication(profile: ProfileData, lost_ms: float) -> str:
    """A rank also sits in a collective while it waits for another."""
    if stage_imbalance(profile):
        rank = slow_rank(profile)
        return "the pipeline" if rank is None else f"the pipeline's slowest stage (rank {rank})"
    if profile.run.pipeline_length > 1:
        return "the rest of the pipeline"
    rank = slow_rank(profile, min_cost_ms=lost_ms / 2)
    if rank is not None:
        return f"the slowest rank ({rank})"
    has_all_ranks = max(len(profile.ranks), 1) >= profile.run.world_size
    return "communication" if has_all_ranks else "communication, or by a slower rank"
