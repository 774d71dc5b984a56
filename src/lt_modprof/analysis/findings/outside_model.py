"""Something other than the training steps takes a large part of the run."""

from collections.abc import Iterator

from lt_modprof.analysis.findings import input_bound
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.profiles.schema import BudgetRow, Finding, ProfileData

CODE = "outside-model"
MIN_SHARE = 0.1
MIN_SECONDS = 0.2
# Every run has these, and in a short one they are bound to be a large share.
MIN_FIXED_COST_SECONDS = 5.0
_FIXED_COSTS = ("start_up", "profiler", "other")

# By topic: what to call it, and what would cut it under Lightning.
_ADVICE = {
    "data": ("Waiting for data", "Raise num_workers or prefetch_factor."),
    "validation": (
        "Validation",
        "Raise check_val_every_n_epoch or val_check_interval, or lower limit_val_batches.",
    ),
    "checkpoint": (
        "Writing checkpoints",
        "Raise ModelCheckpoint's every_n_epochs or every_n_train_steps, or use AsyncCheckpointIO.",
    ),
    "callback": ("The callback {name}", "Have it do its work in fewer steps, or remove it from callbacks."),
    "progress bar": ("The callback {name}", "Raise its refresh_rate, or set enable_progress_bar=False."),
    "hooks": ("The hooks of {name}", "Have them do their work in fewer steps."),
    "logger": ("The logger {name}", "Raise log_every_n_steps, or log fewer values."),
    "profiler": ("Profiling", "Raise the profiler's every_n_epochs, or lower active."),
    "other": ("Code outside the steps", "It runs between epochs, and after the last."),
    "setup": (
        "Setup",
        "That is whatever runs before the first epoch, also tuning, starting workers or waiting for other "
        "ranks. Trainer(profiler='simple') times each hook.",
    ),
    "worker start": ("Starting DataLoader workers", "Set persistent_workers=True."),
    "first batch": ("Waiting for the first batch of new DataLoader workers", "That happened only once."),
    "first step": ("The first step", "That is what it took beyond a usual step."),
    "compilation": (
        "Compilation",
        "Keep TORCHINDUCTOR_CACHE_DIR between runs, or compile the repeated block instead of the model.",
    ),
}
# Where Hugging Face's Trainer has other settings than Lightning's.
_HUGGING_FACE_ADVICE = {
    "data": "Raise dataloader_num_workers or dataloader_prefetch_factor.",
    "validation": "Raise eval_steps, or evaluate on fewer samples.",
    "checkpoint": "Raise save_steps, or set save_only_model=True.",
    "logger": "Raise logging_steps, or take it out of report_to.",
    "setup": "That is whatever runs between on_train_begin and the first step.",
    "worker start": "Set dataloader_persistent_workers=True.",
    "progress bar": "Set disable_tqdm=True.",
}
# For a loop with no trainer. It has no callbacks or loggers that we see.
_PLAIN_LOOP_ADVICE = {
    "data": "Load ahead: in a DataLoader, raise num_workers or prefetch_factor.",
    "validation": "That is all from model.eval() to model.train(). Evaluate less often, or on fewer batches.",
    "checkpoint": "Call torch.save less often, or use torch.distributed.checkpoint.async_save.",
    "profiler": "Raise every_n_train_steps or every_n_epochs, or lower active.",
    "setup": "That is whatever runs before the first step. Under `lt-modprof run` it is all from importing "
    "torch to the end of the first backward pass, compilation included.",
}
# For a validation, test or predict loop on its own, which is a single pass.
_ONE_PASS_ADVICE = {
    "logger": "Log fewer values, and only at the end.",
    "profiler": "Lower the profiler's active.",
    "other": "It runs after the last batch.",
}
# Nothing tells what these consist of, or they cannot be avoided. So their findings promise no gain.
_WITHOUT_FIX = ("other", "setup", "first batch", "first step")


def find(profile: ProfileData) -> Iterator[Finding]:
    if not profile.budget_steps or profile.budget_stage != profile.run.stage:
        return  # a cost must be per step of this profile's loop
    total = sum(row.seconds for row in profile.budget)
    for row in profile.budget:
        least = MIN_FIXED_COST_SECONDS if row.kind in _FIXED_COSTS else MIN_SECONDS
        found = _advice(row, profile)
        if found is None or row.seconds < max(MIN_SHARE * total, least) or _is_told_already(row, profile):
            continue
        subject, advice = found
        saved_s = _saved_seconds(row, profile)
        yield Finding(
            code=CODE,
            op=row.name or row.kind,
            cost_ms=saved_s * 1e3 / profile.budget_steps,
            up_to=saved_s > 0,
            message=f"{subject.format(name=row.name)} took {row.seconds:,.1f} s, "
            f"{row.seconds / total:.0%} of the run. {advice}",
        )


def _saved_seconds(row: BudgetRow, profile: ProfileData) -> float:
    if _topic(row, profile) in _WITHOUT_FIX:
        return 0.0
    if row.starts:  # persistent workers start once too
        return row.seconds * (row.starts - 1) / row.starts
    return row.seconds


def _advice(row: BudgetRow, profile: ProfileData) -> tuple[str, str] | None:
    topic = _topic(row, profile)
    if topic not in _ADVICE:
        return None
    subject, advice = _ADVICE[topic]
    if profile.run.framework == "huggingface":
        advice = _HUGGING_FACE_ADVICE.get(topic, advice)
    elif profile.run.framework is None:
        advice = _PLAIN_LOOP_ADVICE.get(topic, advice)
    if profile.run.stage != "train":
        advice = _ONE_PASS_ADVICE.get(topic, advice)
    return subject, advice


def _topic(row: BudgetRow, profile: ProfileData) -> str:
    if row.kind == "callback" and row.name.endswith(("ProgressBar", "ProgressCallback")):
        return "progress bar"
    if row.kind == "callback" and any(root.type == row.name for root in profile.modules[:1]):
        return "hooks"
    if row.name == "worker start" and (row.starts == 1 or profile.run.stage != "train"):
        return "first batch"
    return row.name if row.kind == "start_up" else row.kind


def _is_told_already(row: BudgetRow, profile: ProfileData) -> bool:
    if row.kind == "data":
        return not profile.idle_is_in_doubt and any(input_bound.find(profile))
    if (row.kind, row.name) == ("start_up", "compilation") and profile.recompiles:
        return sum(cause.seconds for cause in profile.recompiles.causes) > row.seconds / 2
    return False


RULE = Rule(code=CODE, find=find, reads_budget=True, survives_lost_records=True)
