"""Takes a window from its trace to a merged profile and to its files, off the training thread."""

import io
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import IO, Any

from msgspec.structs import replace

from lt_modprof.analysis.findings import with_findings
from lt_modprof.errors import describe
from lt_modprof.options import TIMEOUT_VARIABLE, RecordingOptions, timeout_s
from lt_modprof.profiles.schema import Clock, ProfileData, Recompiles, Run
from lt_modprof.recording.distributed.agreement import ExtraWindow
from lt_modprof.recording.distributed.ranks import SHORT_WAIT_S, Channel, Exchange, Timing
from lt_modprof.recording.distributed.verdicts import Verdicts
from lt_modprof.recording.pipeline.background import Background, Deadline, finishes
from lt_modprof.recording.pipeline.window_files import WindowFiles
from lt_modprof.recording.timing.overhead import Stopwatch, stretch_ms
from lt_modprof.recording.training_loop import TrainingLoop
from lt_modprof.trace.document import decode_profile

_FAILURES_BEFORE_GIVING_UP = 3
_SLICE_S = 0.05  # between two looks at whether the run was interrupted
_ASK_AGAIN_S = 0.25  # how long to wait for the other ranks, which changes as they go on
# After an exception or a signal: for the analysis, then for the files, then for threads to end.
_HURRIED_S = (0.7, 0.5, 0.2)


@dataclass(eq=False)
class WindowResult:
    """One window, from its plan until it is published. Ranks that do not record have one too."""

    label: str  # the same on all ranks
    extra: ExtraWindow | None = None  # the slowdown that it is to explain
    is_scheduled: bool = True
    may_span_epochs: bool = False
    is_confirming: bool = False  # it is longer, to confirm or clear a suspicion
    was_looked_at: bool = False  # for suspects, before it was due
    was_shown: bool = False  # to other callbacks, likewise
    was_logged: bool = False  # likewise
    since_end: Deadline = field(default_factory=Deadline)
    own_ms: float = 0.0  # for which our calls held up training
    lasting_ms: float = 0.0  # what CUPTI cost the unprofiled steps since the last window was due
    waited_ms: float = 0.0  # for the other ranks
    profiled_ms: list[float] = field(default_factory=list)  # its steps, warm-up included
    recorded_steps: int = 0  # the last so many of those
    run: Run | None = None  # None if this rank has no trace of it
    own: "Future[ProfileData | None]" = field(default_factory=Future)
    merged: "Future[ProfileData | None]" = field(default_factory=Future)
    deadline: Deadline = field(default_factory=Deadline)
    is_due: bool = False  # the steps that its clock covers have all run
    clock: Clock | None = None
    recompiles_so_far: Callable[[], Recompiles | None] = lambda: None
    peak_memory_so_far: Callable[[], int | None] = lambda: None
    agreed_timing: "Future[Timing | None] | None" = None

    @property
    def only_confirms(self) -> bool:
        """It was opened for a suspicion alone, and so leaves the schedule's clock running."""
        return not self.is_scheduled and self.extra is None

    def timing(self, clock: Clock | None) -> Timing:
        """The overhead is our own calls, and how much longer we made the steps."""
        overhead_ms = self.own_ms + self.stretch_ms(clock) + self.lasting_ms
        return Timing(clock, overhead_ms, self.recompiles_so_far(), self.peak_memory_so_far())

    def stretch_ms(self, clock: Clock | None) -> float:
        """What the profiler added to its steps."""
        if clock is None:
            return 0.0
        return stretch_ms(self.profiled_ms, self.recorded_steps, clock.wall_ms, self.own_ms)


class Results:
    """The analyses, the files and the exchange with other ranks, for one stage of a run."""

    def __init__(self, loop: TrainingLoop, options: RecordingOptions) -> None:
        self.background = Background()
        self.channel = channel = (
            Channel(loop.rank, loop.stage, loop.dirpath, self.background) if loop.rank.connect else None
        )
        self.files = WindowFiles(
            channel.folder if channel and loop.takes_rank_0s_folder else lambda: loop.dirpath,
            options.keep_last,
            self.background,
            partial(loop.identity.agreed, channel),
        )
        self.worker = loop.worker
        self._loop = loop
        self._timeout_s = timeout_s()
        recording = options.recording_ranks(loop.rank.world_size)
        self._exchange = Exchange(channel, recording, self._timeout_s) if channel else None
        self._analyses: list[Future[None]] = []
        self._failures = 0  # in a row
        self.hurried_wait_s = _HURRIED_S[0]  # for the analyses

    @property
    def has_given_up(self) -> bool:
        return self._failures >= _FAILURES_BEFORE_GIVING_UP

    def count_failure(self) -> None:
        self._failures += 1
        if self._failures == _FAILURES_BEFORE_GIVING_UP:
            self.background.note(
                f"{self._failures} windows in a row failed, so this process records no more."
            )

    def start(self) -> None:
        self.worker.serve(self.files)
        if self.channel:
            self.channel.open()
            if self.channel.rank.number == 0:
                self.background.start(
                    "reach the other ranks", partial(self._loop.identity.announce, self.channel)
                )

    def prepare(self) -> None:
        """So that the worker is ready when the window ends. If it does not start, the analysis says so."""
        self.files.start()
        if self.worker.process is None:
            self.background.start("start the worker process", self.worker.try_to_start)

    def announce(self, window: WindowResult) -> None:
        """Before the export, which may take long and holds the GIL."""
        if self._exchange:
            self.background.call("reach the other ranks", partial(self._exchange.announce, window.label), 0.1)

    def submit(self, window: WindowResult, raw_trace: IO[bytes] | None) -> None:
        if raw_trace is None or window.run is None:
            window.own.set_result(None)
        else:
            task = partial(self._analyse, window, window.run, raw_trace)
            self._analyses = [each for each in self._analyses if not each.done()]
            self._analyses.append(self.background.start("analyse the window", task))
        window.merged = self.background.start("merge the ranks' profiles", partial(self._merge, window))

    def wait_for(self, window: WindowResult) -> bool:
        """Whether its merged profile is there, after waiting for a bounded time."""
        deadline = window.deadline.start()
        self._wait_for_analysis(window)
        if self._exchange is None:
            return self._wait(window.merged, deadline, self._timeout_s + SHORT_WAIT_S)
        began = perf_counter()
        has_come = self._wait_for_ranks(window, self._exchange)
        window.waited_ms += (perf_counter() - began) * 1e3
        return has_come

    def _wait_for_ranks(self, window: WindowResult, exchange: Exchange) -> bool:
        ask = partial(exchange.ask_for, window.label)
        while not self._wait(window.merged, Deadline().start(), _ASK_AGAIN_S):
            seconds = self.background.call("reach the other ranks", ask, 1.0) or 0.0
            if window.deadline.passed(seconds) or self._loop.is_interrupted():
                return False
        return True

    def agree_on(self, name: str, own: Timing) -> "Future[Timing | None]":
        if self._exchange:
            task = partial(self._exchange.agree_on_timing, name, own)
            return self.background.start("share the step times", task)
        alone: Future[Timing | None] = Future()
        alone.set_result(own)
        return alone

    def verdicts(self, topic: str) -> Verdicts:
        return Verdicts(topic, self._loop.rank, self.channel, self.background)

    def finish_analyses(self, hurried: bool) -> None:
        if self.channel and self._exchange and not self.channel.closed.cancelled:
            self.background.call("reach the other ranks", self._exchange.leave, 0.1)
            self.channel.close()
        deadline = Deadline().start()
        try:
            for analysis in self._analyses:
                self._wait(
                    analysis, deadline, self.hurried_wait_s if hurried else self._timeout_s, anyway=hurried
                )
        finally:
            is_cut_short = not all(each.done() for each in self._analyses)
            leave = partial(self.worker.leave, self.files, is_cut_short)
            ended = self.background.start("end the worker process", leave)  # while the last files are written
            if is_cut_short:
                finishes(ended, _HURRIED_S[2])
                wait(self._analyses, _HURRIED_S[2])  # they now keep their raw traces

    def finish_files(self, hurried: bool) -> None:
        """Leaves no process, thread or temporary file, unless one is stuck in the file system."""
        written = self.files.finish()
        try:
            if written and not self._wait(written, Deadline().start(), self._timeout_s * (not hurried)):
                finishes(written, _HURRIED_S[1])
        finally:
            if written and not written.done():
                self.files.cancel()
            self.background.join(_HURRIED_S[2] if hurried else SHORT_WAIT_S)
            self.background.tell_problems()

    def _wait_for_analysis(self, window: WindowResult) -> None:
        """This wait is overhead. The wait for other ranks is not: training would meet a late one anyway."""
        while not window.own.done():
            if window.deadline.passed(self._timeout_s + SHORT_WAIT_S) or self._loop.is_interrupted():
                return
            stopwatch = Stopwatch()
            finishes(window.own, _SLICE_S)
            window.own_ms += stopwatch.read_ms()

    def _wait(self, future: "Future[Any]", deadline: Deadline, seconds: float, anyway: bool = False) -> bool:
        """A signal ends the wait: Lightning saves its emergency checkpoint only after us."""
        while not future.done():
            if deadline.passed(seconds) or (self._loop.is_interrupted() and not anyway):
                return False
            finishes(future, _SLICE_S)
        return True

    def _analyse(self, window: WindowResult, run: Run, raw_trace: IO[bytes]) -> None:
        finished = None
        try:
            with closing(self.worker.analyse(self.files, raw_trace)) as answers:
                profile = decode_profile(next(answers))
                read, self._failures = profile.run, 0
                profile = replace(profile, run=replace(run, gpu=read.gpu, extras=read.extras))
                if self.files.keep_last == 0:  # else nothing of it would be on disk until it is due
                    self.files.add_profile(with_findings(profile), run)
                window.own.set_result(profile)
                (finished,) = answers
        except Exception as error:
            what = "prepare a trace for TensorBoard" if window.own.done() else "analyse the window"
            self.background.note(f"could not {what} ({describe(error)}). Its raw trace is kept.")
        if not window.own.done():
            self.count_failure()
            window.own.set_result(None)
        if finished is None:
            self.files.add_trace(run, raw_trace, is_raw=True)
            return
        raw_trace.close()
        if self.files.keep_last != 0:
            self.files.add_trace(run, io.BytesIO(finished), is_raw=False)

    def _merge(self, window: WindowResult) -> ProfileData | None:
        while not finishes(window.own, _SLICE_S):
            if window.deadline.cancelled:
                return None
            if window.deadline.passed(self._timeout_s):
                limit = f"{self._timeout_s:g} s; {TIMEOUT_VARIABLE} raises that limit"
                self.worker.kill(f"the worker process took over {limit}")
        own = window.own.result()
        return self._exchange.merge(window.label, own, window.deadline) if self._exchange else own
