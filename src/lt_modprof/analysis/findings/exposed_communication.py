"""Collectives run while nothing else does."""

from collections.abc import Iterator

from lt_modprof.schema import Finding, ProfileData

MIN_SHARE = 0.1


def find(profile: ProfileData) -> Iterator[Finding]:
    totals = profile.totals
    if totals.exposed_communication_ms > MIN_SHARE * totals.wall_ms:
        ways = (
            "gradient accumulation, or a larger batch" if profile.run.stage == "train" else "a larger batch"
        )
        yield Finding(
            code="exposed-communication",
            cost_ms=totals.exposed_communication_ms,
            message=f"{totals.exposed_communication_ms:.3g} ms of {totals.communication_ms:.3g} ms of "
            "communication a step is not hidden behind compute; waiting for a slower rank counts too. "
            f"Try more work between exchanges: {ways}.",
        )
