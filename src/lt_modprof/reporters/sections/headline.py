"""What a report is of: the model, the device and the steps."""

from lt_modprof.profiles.schema import ROOT, ProfileData

_REASONS = {"capture": "on demand", "slowdown": "for a slowdown"}


def model_name(profile: ProfileData) -> str:
    roots = [row for row in profile.modules if row.parent is None]
    if not roots:
        return "Trace"
    return max(roots, key=lambda row: (row.name == ROOT, row.times.total_ms)).type


def heading(profile: ProfileData) -> str:
    """For above a table of times."""
    text = f"{profile.device.upper()} ms per step ({_setting(profile)})"
    return f"{text}, profiled" if profile.clock else text


def subtitle(profile: ProfileData) -> str:
    if profile.logged_step is None:
        return _setting(profile)
    return f"{_setting(profile)}, logged at step {profile.logged_step}"


def _setting(profile: ProfileData) -> str:
    run = profile.run
    facts = []
    if run.stage != "train":
        facts.append(f"{run.stage} loop")
    facts.append(f"mean of {profile.steps} steps" if profile.steps > 1 else "1 step")
    if run.epoch is not None:
        facts.append(f"epoch {run.epoch}")
    if run.step is not None:
        facts.append(f"from step {run.step}")
    if run.world_size > 1 and not profile.ranks:
        facts.append(f"rank {run.rank}")
    if profile.device == "cuda" and run.gpu:
        facts.append(run.gpu)
    if run.reason in _REASONS:
        facts.append(_REASONS[run.reason])
    if run.eager:
        facts.append("eager")
    return ", ".join(facts)
