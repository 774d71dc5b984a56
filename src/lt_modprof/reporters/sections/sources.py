"""The files that a report comes from, and the ranks' own profiles among them."""

import os
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from lt_modprof.analysis.findings import straggler
from lt_modprof.analysis.profile_reader import load_ranks
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.redaction import without_secrets
from lt_modprof.reporters.sections.values import printable
from lt_modprof.reporters.sections.verdict import slow_rank
from lt_modprof.storage import filesystem
from lt_modprof.storage.layout import StoredWindow

_FILES_NAMED = 64


class SourceFiles(Struct, frozen=True):
    side: str  # "Before" or "After" in a comparison
    run: str
    files: tuple[str, ...]


def run_title(window: StoredWindow, folder_name: str) -> str:
    """A second fit into one folder is a run of its own. Its number is of the folder in which it began."""
    is_numbered = window.fit and window.run[0] == window.run_folder
    return f"{folder_name} (fit {window.fit + 1})" if is_numbered else folder_name


def source_of(
    profile: ProfileData, run_name: str, window: StoredWindow | None, side: str = ""
) -> SourceFiles:
    """Without a window, `run_name` is the file."""
    files = _files_read(profile, window) if window else []
    named = [printable(file) for file in sorted(files)[:_FILES_NAMED]]
    if len(files) > _FILES_NAMED:
        named.append(f"and {len(files) - _FILES_NAMED:,} more")
    return SourceFiles(side, printable(without_secrets(run_name)), tuple(named))


def rank_profiles(profile: ProfileData, window: StoredWindow, limit: int) -> Iterator[ProfileData]:
    """Of too many ranks, the slow one and the lowest."""
    slow = slow_rank(profile)
    ranks = sorted((row.rank for row in profile.ranks), key=lambda rank: (rank != slow, rank))
    with suppress(ValueError, OSError):  # a file may have gone since
        for own in load_ranks(window, sorted(ranks[:limit])):
            yield _as_straggler(own, profile) if own.run.rank == slow else own


def _as_straggler(own: ProfileData, merged: ProfileData) -> ProfileData:
    """A rank's own file cannot know that it holds the others up."""
    lateness = [each for each in merged.findings if each.code == straggler.CODE]
    others = [each for each in own.findings if each.code != straggler.CODE]
    return replace(own, findings=(*lateness, *others))


def _files_read(profile: ProfileData, window: StoredWindow) -> list[str]:
    files = []
    for each in window.latest:
        if window.file_name(each.path) not in profile.run.unread_files:
            path = each.trace if profile.run.damaged_profile and each.trace else each.path
            files.append(os.path.join(filesystem.shown_name(each.folder), filesystem.shown_name(path)))
    return files
