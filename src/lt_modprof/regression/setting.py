"""The facts about a window, apart from its times, that may explain a change or hide one."""

from collections.abc import Mapping

from lt_modprof.profiles.origin import Origin, commit_label
from lt_modprof.profiles.schema import ProfileData

COMMIT = "commit"
_FRAMEWORKS = {"lightning": "Lightning version", "huggingface": "transformers version", None: ""}


def setting_of(profile: ProfileData) -> dict[str, str]:
    """Without what is unknown."""
    run, origin = profile.run, profile.origin or Origin()
    facts = {
        COMMIT: commit_label(origin.commit, origin.dirty),
        "GPU": run.gpu,
        "torch version": run.torch_version,
        "CUDA version": run.cuda_version,
        _FRAMEWORKS[run.framework]: origin.framework_version,
        "number of ranks": str(run.world_size),
        "precision": run.precision,
        "force_eager setting": str(run.eager),
        "use of activation checkpointing": _on(any(row.times.self_recompute_ms for row in profile.modules)),
        "use of torch.compile": _on(any(row.compiled for row in profile.modules)),
    }
    if run.world_size > 1:  # their times may differ, and a profile has their mean
        facts["number of recorded ranks"] = str(len(profile.ranks) or 1)
    if profile.device == "cpu":
        facts["set of recording options that slow the host"] = ", ".join(run.extras) or "none"
    return {what: value for what, value in facts.items() if what and value is not None}


def differences(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return [
        f"The {what} differs: {old} before, {after[what]} after."
        for what, old in before.items()
        if after.get(what, old) != old
    ]


def _on(is_on: bool) -> str:
    return "on" if is_on else "off"
