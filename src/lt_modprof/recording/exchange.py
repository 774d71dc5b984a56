"""Gives every rank the same profile, with no shared filesystem.

Each function here holds a collective, and reaches it whatever has failed on this rank.
"""

import zlib
from typing import Any

import msgspec
from msgspec.structs import replace

from lt_modprof.analysis.findings import with_findings
from lt_modprof.analysis.ranks import mean_clock, merge, without_details
from lt_modprof.capture.distributed import Group
from lt_modprof.errors import warn_on_failure
from lt_modprof.recording.trackers import run_folder
from lt_modprof.schema import Clock, ProfileData
from lt_modprof.trace import storage
from lt_modprof.trace.document import decode_profile


def share_profile(group: Group, own: ProfileData | None) -> ProfileData | None:
    if not group.is_connected:
        return own
    have_one = group.gather(own is not None)
    if not any(have_one):
        return None
    packed = None
    with warn_on_failure("send this rank's profile"):
        if own is not None:  # the merge keeps the details of the lowest rank only
            sent = own if group.rank == have_one.index(True) else without_details(own)
            packed = zlib.compress(msgspec.json.encode(sent), 1)
    received = [each for each in group.gather(packed) if each]
    with warn_on_failure("merge the ranks' profiles"):
        return merge(decode_profile(zlib.decompress(each)) for each in received)
    return None


def share_clock(
    group: Group, profile: ProfileData | None, clock: Clock | None, overhead_ms: float
) -> ProfileData | None:
    clocks, overheads = zip(*group.gather((clock, overhead_ms)), strict=True)
    with warn_on_failure("add the unprofiled steps to the profile"):
        return profile and with_findings(
            replace(profile, clock=mean_clock(clocks), overhead_ms=max(overheads))
        )
    return profile


def share_default_folder(group: Group, trainer: Any) -> str:
    folder = str(trainer.default_root_dir)
    if trainer.is_global_zero:
        with warn_on_failure("find the logger's folder"):
            folder = run_folder(trainer)
    return storage.join(group.gather(folder)[0], "modprof")
