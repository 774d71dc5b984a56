"""The step waits while a batch that has been fetched is made ready, or copied to the GPU."""

from collections import defaultdict
from collections.abc import Iterator

from lt_modprof.analysis.findings.gain import MIN_INPUT_SHARE, Cause, gains, host_time
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.gpu.gpu_evidence import GpuEvidence
from lt_modprof.analysis.gpu.replay import Fix
from lt_modprof.analysis.step.account import profiled_account, step_name
from lt_modprof.profiles.labels import figure, label
from lt_modprof.profiles.schema import Account, Finding, ProfileData, WhatIf

CODE = "batch-preparation"
_MODULES_NAMED = 2
_MANY_TENSORS = 20
_MIN_MODULES_SHARE = 0.01  # of the preparation


def causes(profile: ProfileData, evidence: GpuEvidence) -> Iterator[Cause]:
    """The host may prepare while the GPU is still busy, and fall behind it only later in the step."""
    on_host, on_gpu = (profiled_account(profile.totals, device) for device in ("cpu", "cuda"))
    spent_ms = on_host.preparation_wait_ms + on_gpu.copy_ms
    if spent_ms >= MIN_INPUT_SHARE * profile.totals.wall_ms:
        copies = [event for event in evidence.attribution.launched if event.owner.phase == "data"]
        fix = Fix(host=evidence.batch.preparing, events=dict.fromkeys(copies, 0.0))
        yield WhatIf(code=CODE, spent_ms=spent_ms), fix


def find(profile: ProfileData) -> Iterator[Finding]:
    account = profile.account
    if account is None:
        return
    gain = max([account.preparation_wait_ms + account.copy_ms, *(ms for _, ms in gains(profile, CODE))])
    if gain and gain >= MIN_INPUT_SHARE * account.wall_ms:
        yield Finding(
            code=CODE,
            op=profile.preparation_hook,
            cost_ms=round(gain, 6),
            up_to=True,
            message=_message(profile, account, gain),
        )


def _message(profile: ProfileData, account: Account, gain_ms: float) -> str:
    step = f"the {figure(account.wall_ms)} ms of {step_name(profile)}"
    if account.copy_ms > gain_ms / 2:
        return (
            f"Copying the batch to the GPU takes {figure(account.copy_ms)} of {step}, with no compute beside "
            "it. Send less, such as uint8 images, or copy the next batch on a second stream."
        )
    hook = profile.preparation_hook
    what = f"Preparing the batch in {hook}" if hook else "Moving the batch to the device"
    verb = "keeps the GPU waiting for" if profile.device == "cuda" else "takes"
    loss = f"{verb} {figure(account.preparation_wait_ms)} of {step}."
    if gain_ms > (account.preparation_wait_ms + account.copy_ms) * 1.01:
        behind = host_time(profile, CODE)
        loss = behind if account.preparation_wait_ms < gain_ms / 4 else f"{loss} It {behind}"
    tensors = _tensors_moved(profile)
    if hook:
        advice = "Make that code quicker, or move what needs no model into the dataset or its collate_fn."
    elif tensors >= _MANY_TENSORS:
        advice = f"It has {figure(tensors)} tensors: collate it into fewer, larger ones."
    else:
        advice = ""
    return " ".join(filter(None, [what, loss, preparing_modules(profile), advice]))


def _tensors_moved(profile: ProfileData) -> float:
    return sum(row.calls for row in profile.operators if (row.phase, row.name) == ("data", "aten::to"))


def preparing_modules(profile: ProfileData) -> str:
    """A sentence, which is empty if they take next to nothing."""
    by_group: dict[str, float] = defaultdict(float)
    for row in profile.modules:
        if row.preparation_ms:
            by_group[row.group] += row.preparation_ms
    whole_ms = profiled_account(profile.totals, profile.device).main_parts["preparation"]
    if sum(by_group.values()) <= _MIN_MODULES_SHARE * whole_ms:
        return ""
    named = ", ".join(map(label, sorted(by_group, key=lambda name: -by_group[name])[:_MODULES_NAMED]))
    what = "Modules' kernels" if profile.device == "cuda" else "Modules"
    return (
        f"{what} take {figure(sum(by_group.values()))} ms of a profiled step's preparation, most in {named}."
    )


RULE = Rule(code=CODE, find=find, causes=causes)
