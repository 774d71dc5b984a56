"""The view of a window in a folder: with its trend, its ranks and the files that it comes from."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from lt_modprof.analysis.profile_reader import load_ranks
from lt_modprof.profiles.schema import ProfileData
from lt_modprof.redaction import without_secrets
from lt_modprof.reporters.html.rank_lines import ranks_to_show
from lt_modprof.reporters.html.report import report_view
from lt_modprof.reporters.html.trend import Point, read_point, trend
from lt_modprof.reporters.html.view import Source, View
from lt_modprof.reporters.terminal import printable
from lt_modprof.storage import filesystem
from lt_modprof.storage.layout import Window

_FILES_NAMED = 64


def window_view(
    profile: ProfileData,
    run_name: str,
    window: Window,
    others: Sequence[Window],
    read: Callable[[Window], Point] = read_point,
) -> View:
    view = report_view(profile, *trend(profile, window, others, read))
    sources = [source_of(profile, run_name, window)]
    by_rank = {}
    with suppress(ValueError, OSError):  # a file may have gone since
        for own in load_ranks(window, ranks_to_show(profile)):
            by_rank[str(own.run.rank)] = replace(report_view(own), sources=sources, ranks=view.ranks)
    return replace(view, sources=sources, by_rank=by_rank)


def source_of(profile: ProfileData, run_name: str, window: Window | None, side: str = "") -> Source:
    """Without a window, `run_name` is the file."""
    files = []
    for each in window.latest if window else ():
        if window and window.file_name(each.path) in profile.run.unread_files:
            continue
        path = each.trace if profile.run.damaged_profile and each.trace else each.path
        files.append(os.path.join(filesystem.shown_name(each.folder), filesystem.shown_name(path)))
    more = [f"and {len(files) - _FILES_NAMED:,} more"] if len(files) > _FILES_NAMED else []
    return Source(
        side, printable(without_secrets(run_name)), [*map(printable, sorted(files)[:_FILES_NAMED]), *more]
    )
