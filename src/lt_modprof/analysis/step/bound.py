"""What holds the step back: the GPU's own work, or whatever keeps the GPU from it the longest."""

from lt_modprof.profiles.schema import Account, Bound, ProfileData

MIN_LOSS = 0.2  # of the step
MAX_LOSSES = 0.5  # together


def find_bound(profile: ProfileData) -> Bound | None:
    account = profile.account
    if account is None or (profile.device == "cuda" and profile.what_ifs is None):
        return None
    losses = lost_ms(account)
    worst = max(losses, key=losses.__getitem__)
    if losses[worst] >= MIN_LOSS * account.wall_ms:
        return worst
    if profile.device == "cpu":
        return "host"
    if account.unexplained_ms >= MIN_LOSS * account.wall_ms:
        return None
    if sum(losses.values()) + account.unexplained_ms <= MAX_LOSSES * account.wall_ms:
        return "gpu"
    return worst if losses[worst] >= account.unexplained_ms else None


def lost_ms(account: Account) -> dict[Bound, float]:
    """The time in which the device is known to compute nothing."""
    parts = account.main_parts
    return {
        "input": parts["data_wait"] + parts["copy"] + account.preparation_wait_ms,
        "communication": parts["communication"],
        "host": parts["host"],
    }
