"""The view of a window in a folder: with its trend, its ranks and the files that it comes from."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from lt_modprof.profiles.schema import ProfileData
from lt_modprof.reporters.html.profile_view import report_view
from lt_modprof.reporters.html.view import View
from lt_modprof.reporters.sections.sources import rank_profiles, source_of
from lt_modprof.reporters.sections.trend import TrendPoint, read_point, trend
from lt_modprof.storage.layout import StoredWindow

# Each rank's own view makes the page as large again.
_MIN_RANK_VIEWS = 2
_MAX_RANK_VIEWS = 8
_MAX_MODULES_IN_VIEWS = 20_000


def window_view(
    profile: ProfileData,
    run_name: str,
    window: StoredWindow,
    others: Sequence[StoredWindow],
    read: Callable[[StoredWindow], TrendPoint] = read_point,
) -> View:
    view = report_view(profile, *trend(profile, window, others, read))
    sources = [source_of(profile, run_name, window)]
    room = _MAX_MODULES_IN_VIEWS // (len(profile.modules) or 1)
    limit = min(max(room, _MIN_RANK_VIEWS), _MAX_RANK_VIEWS)
    by_rank = {}
    for own in rank_profiles(profile, window, limit):
        by_rank[str(own.run.rank)] = replace(
            report_view(own), sources=sources, ranks=view.ranks, job_state=view.job_state
        )
    return replace(view, sources=sources, by_rank=by_rank)
