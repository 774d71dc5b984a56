"""Takes a window from its raw trace to a merged profile and to its files, off the training thread."""

import os
from concurrent.futures import Future, wait
from functools import partial

from msgspec.structs import replace

from lt_modprof.errors import InputError, describe
from lt_modprof.options import TIMEOUT_VARIABLE, Options, timeout_s
from lt_modprof.profiles.schema import ProfileData, Run, Stage
from lt_modprof.recording import late
from lt_modprof.recording.deadline import SLICE_S, Deadline
from lt_modprof.recording.distributed.ranks import SHORT_WAIT_S, Channel, Exchange, Timing
from lt_modprof.recording.distributed.verdicts import Verdicts
from lt_modprof.recording.job import Shared
from lt_modprof.recording.pipeline.background import Background, LazyTimer, finishes
from lt_modprof.recording.pipeline.window_files import WindowFiles, discard
from lt_modprof.recording.pipeline.worker import TRAINING_ENDED
from lt_modprof.recording.timing.overhead import Stopwatch
from lt_modprof.recording.window import Window

_FAILURES_BEFORE_GIVING_UP = 3
_ASK_AGAIN_S = 0.25  # how long to wait for the other ranks, which changes as they go on
# Even after the deadline has passed:
_GRACE_FOR_FILES_S = 0.5
_GRACE_FOR_THREADS_S = 0.2


class Pipeline:
    """For one stage. It fills in a window's two futures, `own` and `merged`."""

    def __init__(self, stage: Stage, options: Options, shared: Shared, deadline: Deadline) -> None:
        job = shared.job
        self.background = Background()
        self.channel = Channel(job.rank, stage, job.dirpath, self.background) if job.rank.connect else None
        self._identity = shared.state.identity
        self._job = job
        self._origin_reader = shared.origin_reader
        self._now = shared.machine.now
        self._analyser = shared.analyser
        self._deadline = deadline
        self._timeout_s = timeout_s()
        self._analyses: list[Future[None]] = []
        self._failures = 0  # in a row
        self._is_closed = False
        self._own_token = os.urandom(8).hex()
        identity = partial(self._identity.agreed, self.channel)
        self.files = WindowFiles(self._folder, options.keep_last, self.background, identity)
        self._options = options  # of the newest window

    @property
    def attempt(self) -> str:
        """Tells this start of the run from an earlier one."""
        return (self.channel and self.channel.token) or self._own_token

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
        self._analyser.clean_up_if_killed(self.files.leftovers)
        if self.channel is None:
            return
        self.channel.open()
        if self._job.rank.number == 0:
            self.background.start("reach the other ranks", partial(self._identity.announce, self.channel))

    def prepare(self) -> None:
        """A window begins."""
        late.import_all()
        self.files.start()

    def start_worker(self) -> None:
        """Call before the export, which holds the GIL. Any sooner, it would take a core from the steps."""
        self.background.call("start the worker process", self._analyser.warm_up, 0.1)

    def announce(self, window: Window) -> None:
        """Tells the other ranks that it has ended. Before the export, which is long and holds the GIL."""
        self._options = window.options
        if exchange := self._exchange(window.options):
            self.background.call("reach the other ranks", partial(exchange.announce, window.label), 0.1)

    def submit(self, window: Window) -> None:
        if window.raw_trace is None or window.run is None:
            window.own.set_result(None)
        else:
            task = partial(self._analyse, window, window.run, window.raw_trace)
            self._analyses = [each for each in self._analyses if not each.done()]
            self._analyses.append(self.background.start("analyse the window", task))
        window.merged = self.background.start("merge the ranks' profiles", partial(self._merge, window))

    def wait_for(self, window: Window) -> bool:
        """Whether its merged profile is there, after waiting for a bounded time."""
        timer, longest_s = window.since_needed.start(), self._timeout_s + SHORT_WAIT_S
        while not (window.own.done() or timer.passed(longest_s) or self._deadline.has_passed):
            stopwatch = Stopwatch(self._now)  # for each slice, so that it can tell a stalled process
            finishes(window.own, SLICE_S)
            window.own_ms += stopwatch.read_ms()
        exchange = self._exchange(window.options)
        if exchange is None:
            return self._deadline.wait(window.merged, longest_s, timer)
        # This wait is no overhead: training would meet a late rank anyway.
        began = self._now()
        has_come = self._wait_for_ranks(window, exchange)
        window.waited_ms += (self._now() - began) * 1e3
        return has_come

    def agree_on(self, name: str, own: Timing) -> "Future[Timing | None]":
        if exchange := self._exchange(self._options):
            task = partial(exchange.agree_on_timing, name, own)
            return self.background.start("share the step times", task)
        alone: Future[Timing | None] = Future()
        alone.set_result(own)
        return alone

    def verdicts(self, topic: str) -> Verdicts:
        return Verdicts(topic, self._job.rank, self.channel, self.background)

    def leave_the_store(self) -> None:
        """It goes when rank 0's process ends, so nothing may poll it after the last batch."""
        if self.channel:
            self.channel.close()

    def finish_analyses(self) -> None:
        """One that is not done by the deadline keeps its raw trace."""
        if self.channel and not self.channel.closed.cancelled:
            if exchange := self._exchange(self._options):
                self.background.call("reach the other ranks", exchange.leave, 0.1)
            self.channel.close()
        timer = LazyTimer().start()
        try:
            for analysis in self._analyses:
                self._deadline.wait(analysis, self._timeout_s, timer)
        finally:
            self._is_closed = True
            if not all(each.done() for each in self._analyses):
                self._analyser.kill(TRAINING_ENDED)
                wait(self._analyses, 2 * _GRACE_FOR_THREADS_S)

    def finish_files(self) -> None:
        """Leaves no thread or temporary file, unless one is stuck in the file system."""
        written = self.files.finish()
        try:
            if written and not self._deadline.wait(written, self._timeout_s):
                finishes(written, _GRACE_FOR_FILES_S)
        finally:
            if written and not written.done():
                self.files.cancel()
            self.background.join(_GRACE_FOR_THREADS_S if self._deadline.is_hurried else SHORT_WAIT_S)
            self.background.tell_problems()

    def _exchange(self, options: Options) -> Exchange | None:
        """None while there is nobody to exchange with, so that nothing waits for them."""
        if self.channel is None or self.channel.is_alone:
            return None
        return Exchange(self.channel, options.recording_ranks(self._job.rank.world_size), self._timeout_s)

    def _folder(self) -> str:
        if self.channel and self._job.takes_rank_0s_folder:
            return self.channel.folder()
        return self._job.dirpath

    def _wait_for_ranks(self, window: Window, exchange: Exchange) -> bool:
        ask = partial(exchange.ask_for, window.label)
        while not self._deadline.wait(window.merged, _ASK_AGAIN_S):
            seconds = self.background.call("reach the other ranks", ask, 1.0) or 0.0
            if window.since_needed.passed(seconds) or self._deadline.has_passed:
                return False
        return True

    def _analyse(self, window: Window, run: Run, raw_trace: str) -> None:
        try:
            self._analyse_and_store(window, run, raw_trace)
        finally:
            if not window.own.done():
                self.count_failure()
                window.own.set_result(None)

    def _analyse_and_store(self, window: Window, run: Run, raw_trace: str) -> None:
        # The worker removes the path, and this keeps the content for if it fails.
        trace = open(raw_trace, "rb")  # noqa: SIM115 - `add_trace` closes it
        try:
            with self._analyser.turn():
                if self._is_closed:
                    raise InputError(TRAINING_ENDED)
                self._take_profile(window, run, self._analyser.analyse(raw_trace))
                self._store_finished_trace(run)  # only now, so that metrics need not wait for it
        except Exception as error:
            what = "prepare a trace for TensorBoard" if window.own.done() else "analyse the window"
            self.background.note(f"could not {what} ({describe(error)}). Its raw trace is kept.")
            self.files.add_trace(run, trace, is_raw=True)
        else:
            trace.close()
        finally:
            discard(raw_trace)

    def _store_finished_trace(self, run: Run) -> None:
        if self.files.keep_last == 0:
            self._analyser.finish_trace(None)
            return
        with self.files.temporary_path() as path:
            self._analyser.finish_trace(path)
            self.files.add_trace(run, open(path, "rb"), is_raw=False)  # noqa: SIM115
        discard(path)

    def _take_profile(self, window: Window, run: Run, profile: ProfileData) -> None:
        self._failures = 0
        profile = replace(profile, run=replace(run, gpu=profile.run.gpu, extras=profile.run.extras))
        # Before merging, so that all ranks agree.
        profile = replace(profile, origin=self._origin_reader.origin)
        if self.files.keep_last == 0:  # with no trace, nothing of it would be on disk until it is due
            self.files.add_profile(late.findings.with_findings(profile), run)
        window.own.set_result(profile)

    def _merge(self, window: Window) -> ProfileData | None:
        while not finishes(window.own, SLICE_S):
            if window.since_needed.cancelled:
                return None
            if window.since_needed.passed(self._timeout_s):
                limit = f"{self._timeout_s:g} s; {TIMEOUT_VARIABLE} raises that limit"
                self._analyser.kill(f"the worker process took over {limit}")
        own = window.own.result()
        exchange = self._exchange(window.options)
        return exchange.merge(window.label, own, window.since_needed) if exchange else own
