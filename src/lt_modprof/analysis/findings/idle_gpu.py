"""The GPU idles for much of the step, and no other rule explains it. This one says where."""

from collections import defaultdict
from collections.abc import Iterator

from lt_modprof.analysis.findings.gain import place
from lt_modprof.analysis.findings.rule import Rule
from lt_modprof.analysis.step.account import step_name
from lt_modprof.analysis.step.bound import MIN_LOSS
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import Finding, IdleCause, Phase, ProfileData

CODE = "idle-gpu"
MIN_SHARE = MIN_LOSS  # so a step that is bound by the host always has a finding
EXPLAINED_SHARE = 0.5  # of that idle time, by the other findings' gains together
_NOT_THE_HOSTS: tuple[IdleCause, ...] = ("data", "preparation", "start_up", "unrecorded")


def find(profile: ProfileData) -> Iterator[Finding]:
    """There is no cause to take out of a replay, so all of the idle time is the bound."""
    account = profile.account
    if account is None or not profile.idle:
        return
    idle_ms = account.host_wait_ms + account.communication_wait_ms
    explained = sum(each.cost_ms for each in profile.findings)
    if idle_ms < MIN_SHARE * profile.wall_ms or explained >= EXPLAINED_SHARE * idle_ms:
        return
    groups: dict[str | None, str] = {row.name: row.group for row in profile.modules}
    places: dict[tuple[str | None, Phase], float] = defaultdict(float)
    for row in profile.idle:
        if row.cause not in _NOT_THE_HOSTS:
            places[groups.get(row.module), row.phase] += row.ms
    worst = sorted(places, key=lambda key: -places[key])[:3]
    whole = sum(places.values())
    parts = ", ".join(f"{places[key] / whole:.0%} in {place(profile, *key)}" for key in worst)
    yield Finding(
        code=CODE,
        module=worst[0][0],
        cost_ms=round(idle_ms, 6),
        up_to=True,
        message=f"The GPU waits for the host for {figure(idle_ms)} ms of {step_name(profile)}, with no "
        f"single known cause. Of that time the host spends {parts}. Look there with with_stack=True.",
    )


RULE = Rule(code=CODE, find=find, is_last_resort=True)
