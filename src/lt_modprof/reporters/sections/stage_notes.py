"""What a report says of ranks that hold different parts of the model."""

from lt_modprof.analysis.step.stages import stage_imbalance
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import ProfileData


def stage_notes(profile: ProfileData) -> list[str]:
    run, found = profile.run, []
    if stages := stage_imbalance(profile):
        found.append(
            f"Pipeline imbalance: the slowest stage computes for {figure(stages.slowest_ms)} ms (rank "
            f"{stages.slowest.rank}), {stages.slowest_ms / stages.mean_ms:.2f} times the mean, and the "
            f"quickest for {figure(stages.quickest_ms)} ms (rank {stages.quickest.rank})."
        )
    if any(row.rank_share < 1 for row in profile.modules):
        found.append(
            "A module's time is its mean over the ranks that have it, so the modules add up to more "
            "than their part of the mean rank's step."
        )
    if len(run.pipeline_stages) < run.pipeline_length:
        stages_shown = ", ".join(map(str, run.pipeline_stages))
        # In a plain loop each rank has only its own profile, also if all of them record.
        remedy = 'record with ranks="all"' if run.expected_ranks else "load the folder with all their windows"
        found.append(
            f"Of the pipeline's {run.pipeline_length} stages, this is only stage {stages_shown}. Its "
            f"communication includes waiting for the others. To compare them, {remedy}."
        )
    return found
