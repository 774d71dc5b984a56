"""Each rank's thread that looks at training: ProgressWatch -> Relay -> StallJudge -> StatusWriter.

It never calls CUDA, which would spoil the capture of a graph, and could block while holding the GIL.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from time import monotonic, sleep, time

from msgspec.structs import replace

from lt_modprof.analysis.ranks.stragglers import find_straggler, import_straggler_analysis
from lt_modprof.errors import describe
from lt_modprof.profiles.job_facts import JobFacts
from lt_modprof.profiles.job_status import RankStatus
from lt_modprof.recording.job import Shared
from lt_modprof.recording.live.beat import Beat
from lt_modprof.recording.live.own_beat import own_beat, with_place
from lt_modprof.recording.live.progress import ProgressWatch
from lt_modprof.recording.live.relay import Relay
from lt_modprof.recording.live.stall_judge import StallJudge
from lt_modprof.recording.live.stall_reporter import StallReporter, with_places
from lt_modprof.recording.live.status_writer import StatusWriter
from lt_modprof.recording.pipeline.background import Background, finishes
from lt_modprof.recording.protocols import Sink
from lt_modprof.recording.recorder import Recorder
from lt_modprof.storage import filesystem

BEAT_S = 2.0
_BEATS_PER_PATIENCE = 5  # at least, where the user has set that
_RANK_0S_DELAY = 0.05  # of a beat
_LATE_S = 1.5  # a beat that is later than this shows that the process was suspended
_BEATS_PER_HISTORY, _HISTORIES_PER_BEAT = 2, 64  # at least, and at most on average
_BEATS_PER_MEMORY_LOOK = 3
_BEATS_UNRELAYED = 3  # after which a rank writes its own status
_FAILURES_WRITTEN = 8
_PLACES_READ = 16
_STORE_WAIT_S = 1.0
_LAST_BEATS_WAIT_S = 0.5
_CLOSING_S, _HURRIED_CLOSING_S = 5.0, 0.3


def history_turn(world_size: int, beat_s: float) -> int:
    """All ranks send their histories at 0, so that those overlap, and the reporter reads them at 1."""
    return round(time() / beat_s) % max(_BEATS_PER_HISTORY, world_size // _HISTORIES_PER_BEAT)


@dataclass
class _Heard:
    """From the store."""

    is_relayed: bool = False  # another rank reports this one
    beats: list[Beat] = field(default_factory=list)
    places: list[Beat] = field(default_factory=list)
    histories: dict[int, bytes] = field(default_factory=dict)


class Heartbeat:
    def __init__(self, recorder: Recorder, sink: Sink, shared: Shared, fetches: Callable[[], int]) -> None:
        """Make it on the training thread, once the recorder has started."""
        self.wants_visit = True
        self._recorder = recorder
        self._shared = shared
        self._rank = shared.job.rank.number
        self._background = Background()
        self._progress = ProgressWatch(recorder, fetches)
        given_s = self._progress.given_patience_s
        self._beat_s = BEAT_S if given_s is None else max(min(BEAT_S, given_s / _BEATS_PER_PATIENCE), 0.05)
        channel = recorder.parts.pipeline.channel
        self._relay = Relay(channel) if channel else None
        self._judge = StallJudge(self._beat_s)
        self._stalls = StallReporter(shared, sink, recorder.parts.monitor.rules, self._background)
        self._writer = StatusWriter(recorder, shared, self._background, self._beat_s)
        self._exchanging: Future[_Heard | None] | None = None  # one that took too long
        self._count = self._unrelayed = 0
        self._has_warned = False
        self._last_place: tuple[object, Beat] | None = None
        self._gpu_peak_bytes: int | None = None
        self._has_ended, self._has_closed = threading.Event(), threading.Event()
        self._last_beat: Future[None] = Future()
        self._import_ahead()
        self._background.start("watch the job", self._run)

    def visit(self) -> None:
        """What only the training thread may do. Call after a batch, if `wants_visit`."""
        self.wants_visit = False
        self._progress.note_place()
        if self._count % _BEATS_PER_MEMORY_LOOK == 1 or self._gpu_peak_bytes is None:
            self._gpu_peak_bytes = self._recorder.parts.capture.peak_memory_bytes(is_step_end=True)
        self._background.tell_problems()

    def end(self, error: BaseException | None = None) -> None:
        """No batch is to come. It does not wait."""
        log, step = self._shared.log, self._recorder.step
        # Not a subclass: Lightning raises one without a code for SIGTERM.
        is_clean_exit = type(error) is SystemExit and not error.code
        if error is not None and not is_clean_exit:
            log.ending = JobFacts(state="failed", error=type(error).__name__, step=step)
        elif log.ending.state is None:
            log.ending = JobFacts(state="finished", step=step)
        self._has_ended.set()

    def await_last_beat(self, hurried: bool) -> None:
        """After that the job's log is complete."""
        self.end()
        finishes(self._last_beat, _HURRIED_CLOSING_S if hurried else _CLOSING_S)

    def close(self, hurried: bool) -> None:
        self._has_closed.set()
        self._background.join(_HURRIED_CLOSING_S if hurried else _CLOSING_S)
        self._background.tell_problems()

    def _import_ahead(self) -> None:
        """A loader's worker that is forked while our thread imports a module could never import that one."""
        if self._relay:
            import_straggler_analysis()
        if self._rank == 0:
            filesystem.import_backend(self._shared.job.dirpath)

    def _run(self) -> None:
        try:
            awake_s = 0.0
            while not self._has_ended.is_set():
                began = monotonic()
                if ranks := self._try_beat(awake_s, JobFacts()):
                    self._writer.offer(ranks)
                self._has_ended.wait(self._until_next_beat_s())
                awake_s = monotonic() - began
                if awake_s > self._beat_s + _LATE_S:
                    awake_s = self._beat_s
            ending = self._shared.log.ending
            ranks = self._try_beat(awake_s, ending)
        finally:
            self._last_beat.set_result(None)
        # A script may go on for long before it closes us, or be killed.
        if ranks and (ending.error or not self._has_closed.wait(self._beat_s)):
            self._writer.write_now(ranks, False, _CLOSING_S)
        self._has_closed.wait()
        if ranks or self._shared.log.ending != ending:
            own = self._own(self._shared.log.ending).as_status()
            self._writer.write_now(ranks | {self._rank: replace(own, in_collective=None)}, True, _CLOSING_S)

    def _until_next_beat_s(self) -> float:
        """By the time of day, so that the ranks' beats are of one moment. Rank 0 comes just after them."""
        share = 0.0 if self._rank else _RANK_0S_DELAY
        return self._beat_s - (time() - share * self._beat_s) % self._beat_s

    def _try_beat(self, awake_s: float, ending: JobFacts) -> dict[int, RankStatus]:
        """If one failure ended the beats, a rank that trains on would be taken for dead."""
        try:
            return self._beat(awake_s, ending)
        except Exception as error:
            if not self._has_warned:
                self._background.note(f"could not watch the job ({describe(error)}).")
            self._has_warned = True
            return {self._rank: self._own(ending).as_status()} if ending.state else {}

    def _beat(self, awake_s: float, ending: JobFacts) -> dict[int, RankStatus]:
        """Returns the ranks that this one reports."""
        self._progress.look(awake_s)
        self._count += 1
        self.wants_visit = True
        own = self._own(ending)
        place = self._place(own)
        heard = self._exchange(own, place)
        self._unrelayed = 0 if heard.is_relayed else self._unrelayed + 1
        may_be_relayed = self._rank and own.state == "running" and self._unrelayed <= _BEATS_UNRELAYED
        if not heard.beats and (heard.is_relayed or may_be_relayed):
            return {}
        if heard.histories:
            self._shared.log.straggler = find_straggler(heard.histories)
        self._judge.hear([*heard.beats, own], awake_s, self._recorder.is_near_a_window)
        standstill = self._judge.standstill
        ranks = with_places(self._judge.beats, standstill, [*heard.places, *([place] if place else [])])
        self._stalls.update(standstill, ranks, awake_s, self._progress.activity)
        return ranks

    def _place(self, own: Beat) -> Beat | None:
        """Once for each line at which the thread stands, since that walks the whole model."""
        line = self._progress.line
        if line is None or own.state != "running":
            return None
        if self._last_place is None or self._last_place[0] != (own.step, line):
            self._last_place = (own.step, line), with_place(own, self._recorder, self._progress)
        return self._last_place[1]

    def _own(self, ending: JobFacts) -> Beat:
        own = own_beat(self._recorder, self._progress, self._rank, ending.state or "running")
        return replace(own, count=self._count, error=ending.error, gpu_peak_bytes=self._gpu_peak_bytes)

    def _exchange(self, own: Beat, place: Beat | None) -> _Heard:
        """The store may be in a process that is suspended, and must not stop this thread."""
        relay, earlier = self._relay, self._exchanging
        if relay is None or relay.is_closed or (earlier and not earlier.done()):
            return _Heard()
        task = partial(self._through_store, relay, own, place)
        latest = self._background.start("reach the other ranks", task)
        wait_s = _STORE_WAIT_S + (0.0 if own.state == "running" else _LAST_BEATS_WAIT_S)
        self._exchanging = None if finishes(latest, wait_s) else latest
        answered = earlier if self._exchanging else latest  # a slow store is heard a beat late
        return (answered and answered.result()) or _Heard()

    def _through_store(self, relay: Relay, own: Beat, place: Beat | None) -> _Heard:
        is_last = own.state != "running"
        history = self._recorder.parts.history
        turn = history_turn(self._shared.job.rank.world_size, self._beat_s)
        try:
            if not relay.is_open():
                return _Heard()
            self._recorder.parts.pipeline.files.run_id()  # for its own file, once the store has gone
            relay.send(own, history.packed() if history and (is_last or turn == 0) else None, place)
            if is_last and self._rank == 0:
                self._await_the_others(relay, own)
                relay.close()
            elif own.state == "failed" and relay.count_failure() <= _FAILURES_WRITTEN:
                return _Heard()  # the launcher may end rank 0 before its next beat
            elif not relay.has_lease(self._count) and not self._stalls.is_open:
                return _Heard(is_relayed=not relay.is_closed)
            histories = relay.histories() if is_last or turn == 1 else {}
            return _Heard(False, relay.beats(), relay.places(self._ranks_to_locate()), histories)
        except Exception:  # the store has gone with its process, and each rank now speaks for itself
            relay.is_closed = True
            return _Heard()

    def _await_the_others(self, relay: Relay, own: Beat) -> None:
        """They end within moments of this one. Otherwise each would have to write a file."""
        until = monotonic() + (_LAST_BEATS_WAIT_S if own.state == "finished" else 0.0)
        while monotonic() < until and any(each.state == "running" for each in relay.beats()):
            sleep(0.01)

    def _ranks_to_locate(self) -> list[int]:
        found = self._judge.standstill or self._judge.suspicion
        return [each.rank for each in found.ranks[:_PLACES_READ]] if found else []
