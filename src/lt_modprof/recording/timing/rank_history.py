"""This rank's latest steps, from which rank 0 finds a straggler.

Timing a step's waits costs too much for every step of a long run. So after the first steps it is done
in bursts, which begin by the step's number: ranks must time the same steps, and cannot ask each other.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from math import log2, nan
from typing import TYPE_CHECKING
from zlib import crc32

from lt_modprof.analysis.ranks.history_format import CYCLES, HEADER, MOST_STEPS, ROW, WAIT_SLOTS, pack_row
from lt_modprof.recording.timing.clock import StepClock
from lt_modprof.recording.timing.stretch import Sample

if TYPE_CHECKING:
    from lt_modprof.capture.waits.wait_timer import StepWaits, WaitTimer

FIRST_BURST = 128  # cycles
BURST = 16
_LONGEST_CYCLE = 256  # steps. Ranks that have not met for so long may never do so
# Of the bursts' period to their length. It grows with the waits in a step, since each costs to time.
_LEAST_RATIO, _RATIO_PER_WAIT, _MOST_RATIO = 16, 4, 64
_MOST_DELAY = 64  # steps, after the round number
# Ranks send their histories seconds apart, and those of quick steps must still overlap.
_SHORTEST_PERIOD_MS = 2000.0
_MOST_PENDING = 256  # steps that the GPU has yet to run


@dataclass(slots=True)
class _Cycle:
    is_whole: bool  # all its steps were timed, and so was the one before. Else the ranks began it apart
    steps: int = 0
    wall_ms: float = 0.0
    loading_ms: float = 0.0
    collection_s: float = 0.0
    elements: float = 0.0
    waits_s: list[float] = field(default_factory=list)


class RankHistory:
    """Only `packed` may be called from another thread than the training's."""

    def __init__(self, clock: StepClock, timer: WaitTimer, world_size: int) -> None:
        self._clock = clock
        self._timer = timer
        self._header = HEADER.pack(world_size)
        self._rows = b""
        self._next_burst = 0  # the step with which it begins
        self._burst_length = FIRST_BURST
        self._burst_cycles = self._burst_steps = self._burst_waits = self._steps_in_cycle = 0
        self._in_burst = self._was_interrupted = False
        self._pending: deque[tuple[int, StepWaits]] = deque(maxlen=_MOST_PENDING)
        self._last_read = -1
        self._cycle = _Cycle(is_whole=False)

    def packed(self) -> bytes:
        return self._header + self._rows

    def interrupt(self) -> None:
        """Something other than a step comes next. Ranks that end it sooner wait in the next step."""
        self._was_interrupted = True

    def window_ended(self) -> None:
        """All ranks have it at the same step, and its reason may be a straggler. So a burst follows."""
        self._next_burst = 0

    def step_ended(self, number: int) -> None:
        """After the clock's lap."""
        if self._in_burst:
            self._end_timed_step(number)
        elif number + 1 >= self._next_burst:
            self._in_burst, self._was_interrupted = True, False
            self._timer.switch_on(self._clock.gpu)
        if self._pending:
            self._read_finished_steps()

    def _end_timed_step(self, number: int) -> None:
        waits = self._timer.end_step()
        waits.is_comparable &= not self._was_interrupted
        self._was_interrupted = False
        self._pending.append((number, waits))
        self._burst_steps += 1
        self._burst_waits += len(waits)
        self._steps_in_cycle += 1
        if waits.aligns_ranks:
            self._steps_in_cycle = 0
            self._burst_cycles += 1
        # A burst's first cycle is not whole, so it takes one more.
        if self._burst_cycles > self._burst_length or self._steps_in_cycle > _LONGEST_CYCLE:
            self._in_burst = False
            self._timer.switch_off()
            self._plan_next_burst(number)

    def _plan_next_burst(self, number: int) -> None:
        """The period is a power of two, so ranks that choose different ones still share every other burst."""
        steps, cycles = self._burst_steps, max(self._burst_cycles, 1)
        ratio = min(max(_RATIO_PER_WAIT * self._burst_waits / steps, _LEAST_RATIO), _MOST_RATIO)
        shortest = ratio * BURST * steps / cycles
        if self._clock.recent:
            shortest = max(shortest, _SHORTEST_PERIOD_MS / max(self._clock.recent[-1].wall_ms, 0.1))
        period = 2 ** round(log2(shortest))
        round_step = ((number + 1) // period + 1) * period
        # Else what happens every 32 steps, say, would be in all bursts or in none.
        self._next_burst = round_step + crc32(str(round_step).encode()) % _MOST_DELAY
        self._burst_length = BURST
        self._burst_cycles = self._burst_steps = self._burst_waits = self._steps_in_cycle = 0

    def _read_finished_steps(self) -> None:
        """The clock has a step once the GPU has run it, and never one that a window slowed."""
        recent, pending = self._clock.recent, self._pending
        while pending and recent and pending[0][0] <= recent[-1].number:
            number, waits = pending.popleft()
            sample = next((each for each in reversed(recent) if each.number <= number), None)
            if sample is not None and sample.number == number and waits.is_comparable:
                self._add(sample, waits)

    def _add(self, sample: Sample, waits: StepWaits) -> None:
        seconds = waits.seconds()
        if seconds is None:
            return
        cycle = self._cycle
        cycle.is_whole &= sample.number == self._last_read + 1
        self._last_read = sample.number
        cycle.steps += 1
        cycle.wall_ms += sample.wall_ms
        cycle.loading_ms += sample.data_wait_ms
        cycle.collection_s += waits.collection_s
        cycle.elements += sample.elements or nan
        if cycle.is_whole:
            cycle.waits_s += seconds
        if not waits.aligns_ranks:
            return
        self._cycle = _Cycle(is_whole=True)
        if cycle.is_whole and cycle.steps <= MOST_STEPS:
            times = [cycle.wall_ms / 1e3, cycle.loading_ms / 1e3, cycle.collection_s]
            times += [sum(cycle.waits_s[slot::WAIT_SLOTS]) for slot in range(WAIT_SLOTS)]
            row = pack_row(sample.number, cycle.steps, waits.collectives, cycle.elements, times)
            self._rows = (self._rows + row)[-CYCLES * ROW.size :]
