"""The sentences that every report shows about how far its numbers can be trusted."""

from lt_modprof.schema import ProfileData, label

NO_MODULES = (
    "This trace has no module ranges. To get modules, record with ModuleProfiler, lt_modprof.profile(), "
    "or torch.profiler.profile(with_stack=True)."
)
NEVER_CALLED = "None of the model's modules was called in this window."
COLD = "The run's first step had to be measured, so one-off start-up costs are included."


def notes(profile: ProfileData) -> list[str]:
    found = []
    totals = profile.totals
    if totals.graph_cuda_ms:
        found.append(
            f"{totals.graph_cuda_ms:,.2f} ms a step is replayed from a CUDA graph, which hides its modules "
            "and phases. To see them, profile some steps that run without the graph."
        )
    elif not profile.modules:
        found.append(NEVER_CALLED if profile.run.torch_version else NO_MODULES)
    if profile.run.untraced_device:
        found.append(f"These are the host's times: work on {profile.run.untraced_device} is not recorded.")
    if profile.lacks_kernels:
        found.append("The profiler lost GPU records, so these times are too low.")
    elif totals.skipped_steps:
        found.append("Steps that lost GPU records are left out.")
    if elsewhere := profile.run.on_other_threads:
        names = ", ".join(map(label, elsewhere[:3])) + (
            f" and {len(elsewhere) - 3} more" * bool(elsewhere[3:])
        )
        found.append(
            f"{names} ran on other threads, where torch.profiler records no operators. "
            + (
                "Kernels there have their module's row, unless two different modules ran side by side: "
                "then their backward is in the remainder."
                if profile.device == "cuda"
                else "So that time is the waiting caller's, and its backward is in the remainder."
            )
        )
    if profile.run.cold:
        found.append(COLD)
    if profile.lacks_optimizer:
        found.append("The window holds no optimizer step, so that cost is missing.")
    if profile.run.eager:
        found.append("Eager: compiled code ran eagerly in this window, so these are not the compiled times.")
    if profile.ranks:
        by_module = any(row.rank is not None for row in profile.operators[:1])
        whose = "those of each module's slowest rank" if by_module else f"rank {profile.run.rank}'s"
        found.append(f"Times are means over {len(profile.ranks)} ranks; operators are {whose}.")
    if profile.missing_ranks:
        found.append(f"Missing ranks: {_runs(profile.missing_ranks)}.")
    return found


def heading(profile: ProfileData) -> str:
    return f"{profile.device.upper()} ms per step ({setting(profile)})"


def setting(profile: ProfileData) -> str:
    run = profile.run
    facts = [
        f"mean of {profile.steps} steps" if profile.steps > 1 else "1 step",
        run.epoch is not None and f"epoch {run.epoch}",
        run.step is not None and f"from step {run.step}",
        run.world_size > 1 and not profile.ranks and f"rank {run.rank}",
        profile.device == "cuda" and run.gpu,
        run.eager and "eager",
    ]
    return ", ".join(fact for fact in facts if fact)


def clock_summary(profile: ProfileData) -> str:
    def step(wall_ms: float, data_wait_ms: float | None) -> str:
        return f"{wall_ms:,.2f} ms" + ("" if data_wait_ms is None else f" (data wait {data_wait_ms:,.2f})")

    totals, clock = profile.totals, profile.clock
    text = f"Profiled step: {step(totals.wall_ms, totals.data_wait_ms)}."
    if clock and clock.wall_ms:
        text += (
            f" Median of {clock.steps} unprofiled: {step(clock.wall_ms, clock.data_wait_ms)}."
            f" Stretch: {totals.wall_ms / clock.wall_ms:.2f}x."
        )
    return text


def _runs(numbers: tuple[int, ...]) -> str:
    present = set(numbers)
    firsts = [number for number in numbers if number - 1 not in present]
    lasts = [number for number in numbers if number + 1 not in present]
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
