"""Whose code the host was in at each moment."""

from collections.abc import Collection
from operator import itemgetter

from lt_modprof.analysis.attribution.attribute import Attribution
from lt_modprof.analysis.attribution.owners import Owner
from lt_modprof.analysis.intervals import Interval, innermost
from lt_modprof.profiles.schema import Phase


class HostTimeline:
    """`owners[i]` has the host from `times[i]` on. Index -1, the time before the first, is nobody's."""

    def __init__(self, attribution: Attribution) -> None:
        main_thread = attribution.steps.main_thread
        main = attribution.trace.threads[main_thread]
        outside = attribution.owners.get(None, "other")
        changes: list[tuple[int, int, Owner]] = []
        for span in attribution.timed:
            around = span.parent
            if around is not None and around.owner is span.owner:
                continue
            if around is None and span.thread != main_thread:
                around, _ = innermost(main, span.end)
            after = around.owner if around is not None and around.owner is not None else outside
            # At one instant, inner spans end first, then outer ones, and then the next begin.
            order = len(changes) + 1
            if span.end > span.start:
                changes += [(span.start, order, span.owner), (span.end, -order, after)]
        changes.sort(key=itemgetter(0, 1))
        self.times = [change[0] for change in changes]
        self.owners = [*(change[2] for change in changes), outside]

    def in_phases(self, phases: Collection[Phase]) -> list[Interval]:
        return self._with({owner for owner in set(self.owners) if owner.phase in phases})

    def in_modules(self, modules: Collection[str | None]) -> list[Interval]:
        return self._with({owner for owner in set(self.owners) if owner.module in modules})

    def _with(self, wanted: set[Owner]) -> list[Interval]:
        found: list[Interval] = []
        since = None
        for time, owner in zip(self.times, self.owners, strict=False):
            if owner in wanted:
                since = time if since is None else since
            elif since is not None:
                found.append((since, time))
                since = None
        return found
