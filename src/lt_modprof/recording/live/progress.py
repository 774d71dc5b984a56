"""Follows one rank from outside its training thread, and knows how long that may stand still."""

from collections.abc import Callable
from statistics import median
from threading import get_ident
from types import FrameType

from lt_modprof.options import stall_s
from lt_modprof.recording.live import thread_stack
from lt_modprof.recording.recorder import Recorder

LEAST_PATIENCE_S = 10.0
MOST_PATIENCE_S = 300.0  # half of NCCL's timeout
_STEPS_OF_PATIENCE, _PAUSES_OF_PATIENCE = 10, 3
_IN_A_STEP = ("train", "data", "callback", "logger")
_PHASES = {"train": "training", "data": "data loading", "start_up": "start-up", "other": "between epochs"}


class ProgressWatch:
    """A rank moves if it ends a batch, fetches one, or is seen at a line where it was not since then.

    Outside a step it may go round a loop for ever, so there any change of line counts, or a collective.
    """

    def __init__(self, recorder: Recorder, fetches: Callable[[], int]) -> None:
        """Make it on the training thread."""
        self.given_patience_s = stall_s()
        self.step = recorder.step
        self.since_step_s = 0.0
        self.phase = ""
        self.activity = recorder.parts.budget.train  # of the budget, in which it is
        self.patience_s = MOST_PATIENCE_S
        self.is_in_collective = False
        self.line: int | None = None  # stands for its stack, once that has come to rest
        self._recorder = recorder
        self._fetches = fetches
        self._thread = get_ident()
        self._anchor: thread_stack.Anchor = []
        self.fetched = 0
        self.collectives: dict[str, int] = {}
        self._places: set[int] = set()
        self._last_place: int | None = None
        self._still_s = 0.0
        self._longest_pause_s = 0.0
        self._was_in_step = False

    @property
    def is_overdue(self) -> bool:
        return self._still_s > self.patience_s

    def note_place(self) -> None:
        """For the training thread, after a step."""
        self._thread, self._anchor = get_ident(), thread_stack.anchor_here()

    def frames(self) -> list[FrameType]:
        return thread_stack.frames_of(self._thread)

    def look(self, awake_s: float) -> None:
        """So long has the process run since the last look."""
        parts, step, fetched = self._recorder.parts, self._recorder.step, self._fetches()
        self.since_step_s += awake_s
        self._still_s += awake_s
        if step != self.step:
            running_s = parts.budget.now() - parts.clock.began
            self.since_step_s = min(awake_s, running_s) if parts.clock.running else 0.0
        if (step, fetched) != (self.step, self.fetched):
            # An epoch's first fetch is start-up in the first epoch, but takes as long in the next.
            if self._was_in_step or self.activity in (parts.budget.data, parts.budget.worker_start):
                self._longest_pause_s = max(self._longest_pause_s, self._still_s - awake_s)
            self._places.clear()
            self.line = self._last_place = None
            self._still_s = min(self.since_step_s, awake_s)
        self.step, self.fetched = step, fetched
        collectives, self.collectives = self.collectives, parts.capture.collective_counts()
        if collectives != self.collectives and not self._was_in_step:
            self._still_s = 0.0
        frames = []
        if self._places or self._still_s > self._patience_in_step_s() / 2:  # else it is left in peace
            frames = self.frames()
            if self._is_at_a_new_place(frames):
                self._still_s = 0.0
        self.activity = parts.budget.running_activity()
        self.is_in_collective = thread_stack.is_in_collective(frames)
        self.phase, self._was_in_step = self._phase(frames)
        self.patience_s = self._patience_in_step_s()
        if not self._was_in_step:
            self.patience_s = max(self.patience_s, MOST_PATIENCE_S)

    def _is_at_a_new_place(self, frames: list[FrameType]) -> bool:
        """A thread that has ended does not hang."""
        place = thread_stack.fingerprint(frames)
        seen = self._places if self._was_in_step else {self._last_place}
        is_new = bool(self._places) and place not in seen
        self._places.add(place)
        self.line = place if place == self._last_place or self.is_overdue else None
        self._last_place = place
        return is_new or not frames

    def _phase(self, frames: list[FrameType]) -> tuple[str, bool]:
        """And whether that is a part of every step."""
        budget = self._recorder.parts.budget
        activity = self.activity
        name = activity.name or _PHASES.get(activity.kind, activity.kind)
        if activity.kind in ("callback", "logger"):
            name = f"{activity.kind} {name}"
        if budget.phase is not budget.train or activity.kind not in _IN_A_STEP:
            return name, False
        if work := thread_stack.slow_work_in(frames, self._anchor):
            return work, False
        if frames and thread_stack.has_left_its_loop(frames, self._anchor):
            return "outside the training loop", False
        return name, True

    def _patience_in_step_s(self) -> float:
        if self.given_patience_s is not None:
            return self.given_patience_s
        clock = self._recorder.parts.clock
        steps_ms = clock.last_steps_ms()
        if not steps_ms:
            return MOST_PATIENCE_S
        step_s = median(steps_ms) / 1e3
        by_history_s = max(_STEPS_OF_PATIENCE * step_s, _PAUSES_OF_PATIENCE * self._longest_pause_s)
        backlog_s = clock.queued_steps * step_s  # a host that is far ahead waits so long at its next sync
        longest_s = max(MOST_PATIENCE_S, _PAUSES_OF_PATIENCE * step_s)
        return min(max(LEAST_PATIENCE_S, by_history_s) + backlog_s, longest_s)
