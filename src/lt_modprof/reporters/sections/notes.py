"""The sentences that every report shows about how far its numbers can be trusted."""

from lt_modprof.profiles.folding import fold
from lt_modprof.profiles.labels import figure, label
from lt_modprof.profiles.schema import MAX_DOUBT, OpaqueReason, ProfileData, StepSource
from lt_modprof.reporters.sections.job_words import job_sentences
from lt_modprof.reporters.sections.stage_notes import stage_notes
from lt_modprof.reporters.sections.unowned_notes import unowned_notes
from lt_modprof.reporters.sections.values import listed, rank_list

NO_MODULES = (
    "This trace has no module ranges. To get modules, record with ModuleProfiler, lt_modprof.profile(), "
    "or torch.profiler.profile(with_stack=True)."
)
NEVER_CALLED = "None of the model's modules was called in this window."
COLD = "The run's first step had to be measured, so one-off start-up costs are included."
FUSED = "Fused (~) time is an estimate: a share of kernels that torch.compile made for several modules."
_OPAQUE: dict[OpaqueReason, str] = {
    "cached": "its code came from a compile cache that was filled without the profiler. To see the modules "
    "inside, set TORCHINDUCTOR_CACHE_DIR to an empty folder.",
    "earlier": "it was compiled before profiling began. To see the modules inside, let it first run under "
    "the profiler, or call torch.compiler.reset() beforehand.",
    "failed": "we could not follow this version or mode of Inductor{error}. force_eager=True shows the "
    "modules inside, as eager code.",
    "ambiguous": "a compiled function calls one of several equal modules, and we cannot tell which. To see "
    "inside, compile the modules instead.",
    "unmatched": "a CUDA graph's kernels did not match its code. To see the modules inside, compile without "
    "CUDA graphs.",
}
_STEPS_FROM: dict[StepSource, str] = {
    "loader": "The trace marks no steps. They are inferred from the DataLoader's batches.",
    "training_batches": "The trace marks no steps. They are inferred from the DataLoader's batches, "
    "leaving out those with no backward.",
    "optimizer": "The trace marks no steps. They are inferred from the optimizer's.",
    "unknown": "The trace marks no steps and none can be inferred, so times are for all of it.",
}
_NAMED = 3
_MIN_OTHER_THREADS_SHARE = 0.01


def notes(profile: ProfileData) -> list[str]:
    found = job_sentences(profile.job)
    totals = profile.totals
    if totals.graph_cuda_ms:
        found.append(
            f"{totals.graph_cuda_ms:,.2f} ms a step is replayed from a CUDA graph, which hides its modules "
            "and phases. To see them, profile some steps that run without the graph."
        )
    elif not profile.modules:
        found.append(NEVER_CALLED if profile.run.torch_version else NO_MODULES)
    found += [*unowned_notes(profile), *stage_notes(profile)]
    if profile.run.steps_from:
        found.append(_STEPS_FROM[profile.run.steps_from])
    if profile.run.unread_categories:
        unread = listed(profile.run.unread_categories, _NAMED)
        found.append(f"Events of an unknown device or tool are left out: {unread}.")
    if profile.run.unread_files:
        unread = listed(profile.run.unread_files, _NAMED)
        found.append(f"Only the newest file was read. Nothing says that these are other ranks: {unread}.")
    if profile.run.damaged_profile:
        found.append("The saved profile is damaged, so this comes from its trace, without clock or budget.")
    found += _operators_on_other_threads(profile)
    if profile.run.untraced_device:
        found.append(f"These are the host's times: work on {profile.run.untraced_device} is not recorded.")
    found += _lost_records(profile)
    found += _modules_on_other_threads(profile)
    if profile.run.cold:
        found.append(COLD)
    if profile.lacks_optimizer:
        found.append("The window holds no optimizer step, so that cost is missing.")
    if profile.run.unmarked_optimizer:
        found.append("No range marks the optimizer, so all work that follows backward is in the remainder.")
    if profile.run.eager:
        found.append("Eager: compiled code ran eagerly in this window, so these are not the compiled times.")
    if any(row.fused_ms for row in profile.modules):
        found.append(FUSED)
    found += _opaque_regions(profile)
    if profile.ranks:
        found.append(note_on_ranks(profile))
    if profile.missing_ranks:
        found.append(f"Missing ranks: {rank_list(profile.missing_ranks)}.")
    if profile.was_disturbed:
        found.append("The machine was busy, so these times are too long.")
    return found


def note_on_ranks(merged: ProfileData) -> str:
    by_module = any(row.rank is not None for row in merged.operators[:1])
    whose = "those of each module's slowest rank" if by_module else f"rank {merged.run.rank}'s"
    return f"Times are means over {len(merged.ranks)} ranks; operators are {whose}."


def _lost_records(profile: ProfileData) -> list[str]:
    if profile.is_cut_off:
        return ["The profiler lost GPU records, so these times are too low."]
    totals, sentences = profile.totals, []
    if totals.skipped_steps:
        sentences.append("Steps that lost many GPU records are left out.")
    if totals.estimated_cuda_ms:
        sentences.append(f"{figure(totals.estimated_cuda_ms)} ms a step is estimated, for lost GPU records.")
    if totals.doubt and totals.doubt.total_ms:
        rows = sorted(fold(profile.modules), key=lambda row: -row.times.self_ms)
        names = ["the total"] if profile.lacks_kernels else []
        names += [label(row.name) for row in rows if row.is_in_doubt]
        if names:
            sentences.append(
                f"Lost records could put these over {MAX_DOUBT:.0%} off: {listed(names, _NAMED)}."
            )
    return [" ".join(sentences)] if sentences else []


def _modules_on_other_threads(profile: ProfileData) -> list[str]:
    names = [label(name) for name in profile.run.on_other_threads]
    if not names:
        return []
    if profile.device == "cuda":
        effect = (
            "Kernels there have their module's row, unless two different modules ran side by side: "
            "then their backward is in the remainder."
        )
    else:
        effect = "So that time is the waiting caller's, and its backward is in the remainder."
    return [
        f"{listed(names, _NAMED)} ran on other threads, where torch.profiler records no operators. {effect}"
    ]


def _operators_on_other_threads(profile: ProfileData) -> list[str]:
    rows = sorted((row for row in profile.operators if row.other_thread), key=lambda row: -row.cpu_ms)
    total_ms = sum(row.cpu_ms for row in rows)
    if not rows or total_ms < _MIN_OTHER_THREADS_SHARE * profile.totals.wall_ms:
        return []
    names = listed([f"{row.name} ({figure(row.cpu_ms)} ms)" for row in rows], _NAMED)
    return [f"Other threads run operators for {figure(total_ms)} ms beside the step's CPU time: {names}."]


def _opaque_regions(profile: ProfileData) -> list[str]:
    groups: dict[str | None, str] = {row.name: row.group for row in profile.modules}
    found = []
    for reason, text in _OPAQUE.items():
        regions = [region for region in profile.opaque_regions if region.reason == reason]
        if regions:
            names = list(dict.fromkeys(label(groups.get(region.module)) for region in regions))
            named = ", ".join(names[:_NAMED])
            if len(names) > _NAMED:
                named += ", ..."
            error = f" ({regions[0].error})" if regions[0].error else ""
            found.append(f"Compiled time in {named} is not split by module: {text.format(error=error)}")
    return found
