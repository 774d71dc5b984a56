"""Tells of a stall once when it begins, and once when it is over."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from lt_modprof.profiles.job_facts import Stall
from lt_modprof.profiles.job_status import RankStatus
from lt_modprof.recording.job import Shared
from lt_modprof.recording.job_log import KEPT
from lt_modprof.recording.live.beat import Beat
from lt_modprof.recording.live.stall_judge import Standstill
from lt_modprof.recording.pipeline.background import Background
from lt_modprof.recording.protocols import Sink
from lt_modprof.recording.publisher import run_action
from lt_modprof.recording.timing.budget import Activity
from lt_modprof.redaction import without_secrets
from lt_modprof.regression.alerts import Alert, AlertEvent
from lt_modprof.reporters.sections.stall_words import stall_sentences
from lt_modprof.reporters.sections.values import duration, printable

_STACK_LINES = 12


class StallReporter:
    """It runs beside the training thread, which is stuck. It never ends the run."""

    def __init__(self, shared: Shared, sink: Sink, rules: Sequence[Alert], background: Background) -> None:
        self._shared = shared
        self._sink = sink
        self._rules = [each for each in rules if each.step == "wall" and callable(each.action)]
        self._background = background
        self._open: Stall | None = None
        self._first_rank = 0  # whose step the open one has
        self._activity: Activity | None = None  # in which this rank has waited

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def update(
        self,
        standstill: Standstill | None,
        ranks: Mapping[int, RankStatus],
        awake_s: float,
        activity: Activity | None,
    ) -> None:
        """`activity` is where this rank's budget would book the time."""
        if standstill is None:
            if self._open is not None:
                self._end(self._open, ranks, awake_s)
            return
        first = standstill.ranks[0]
        if self._open is not None:
            self._keep(replace(self._open, seconds=round(self._open.seconds + awake_s, 1)))
            return
        blockers, waiting = (
            [ranks[b.rank] for b in part] for part in (standstill.blockers, standstill.waiting)
        )
        shown, world_size = ranks[first.rank], self._shared.job.rank.world_size
        unheard = [rank for rank in range(world_size) if rank not in ranks]  # as when the store's host hangs
        stall = Stall(
            step=first.step,
            seconds=first.since_step_s,
            rank=first.rank if len(blockers) == 1 and waiting and not unheard else None,
            phase=shown.phase if shown.stack else "",
            module=shown.module,
            message=stall_sentences(blockers, waiting, world_size, unheard),
        )
        self._keep(stall)
        self._first_rank = first.rank
        own = self._shared.job.rank.number
        self._activity = activity if any(each.rank == own for each in standstill.ranks) else None
        headline = f"no progress for {duration(stall.seconds)}. {stall.message}"
        self._tell(headline, (shown.stack or ())[-_STACK_LINES:], stall, first.epoch, is_alarm=True)

    def _end(self, stall: Stall, ranks: Mapping[int, RankStatus], awake_s: float) -> None:
        rank = ranks[self._first_rank]
        trained_s = max(rank.step - stall.step, 0) * (rank.step_ms or 0.0) / 1e3
        stall = replace(stall, seconds=round(stall.seconds + max(awake_s - trained_s, 0.0), 1), is_over=True)
        self._keep(stall)
        self._open = None
        if self._activity is not None:
            self._shared.budget.book_stall(self._activity, stall.seconds)
        if not any(each.state == "failed" for each in ranks.values()):
            text = f"training goes on, after {duration(stall.seconds)} without progress at step {stall.step}."
            self._tell(text, (), stall, rank.epoch, is_alarm=False)

    def _keep(self, stall: Stall) -> None:
        log = self._shared.log
        earlier = log.stalls if self._open is None else log.stalls[:-1]
        log.stalls, self._open = (*earlier, stall)[-KEPT:], stall

    def _tell(self, text: str, stack: Sequence[str], stall: Stall, epoch: int | None, is_alarm: bool) -> None:
        lines = [text, *(f"  {line}" for line in stack)]
        # No warning, since many scripts ignore all of those. And the log may be what hangs.
        logged = without_secrets("\n".join(map(printable, lines)))
        write = partial(logging.getLogger("lt_modprof").warning, "lt_modprof: %s", logged)
        self._background.start("write to the log", write)
        if self._shared.job.rank.number != 0:  # only that has the trackers
            return
        value_ms = 1e3 * stall.seconds
        step = self._sink.logging_step()
        event = AlertEvent("\n".join(lines), stall.module, "stall", value_ms, None, None, epoch, step)

        def send() -> None:
            self._sink.send_alerts([event])
            for rule in self._rules if is_alarm else ():
                if value_ms > (rule.above_ms or 0.0):
                    run_action(rule, event)

        self._background.start("send an alert", send)  # a tracker may be what hangs


def with_places(
    beats: Mapping[int, Beat], standstill: Standstill | None, places: Sequence[Beat]
) -> dict[int, RankStatus]:
    """Each rank as the status shows it."""
    halted = {each.rank: False for each in standstill.blockers} if standstill else {}
    halted |= {each.rank: True for each in standstill.waiting} if standstill else {}
    by_rank = {each.rank: each for each in places}
    ranks = {}
    for rank, beat in beats.items():
        status = replace(beat.as_status(), in_collective=halted.get(rank))
        if rank in halted and beat.state == "running":
            status = replace(status, state="stalled")
            place = by_rank.get(rank)
            if place is not None and place.step == beat.step:
                status = replace(status, phase=place.phase, module=place.module, stack=place.stack)
        ranks[rank] = status
    return ranks
