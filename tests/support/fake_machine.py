"""A clock, a profiler, a worker, a loop and a sink that drive the recording core without torch."""

import json
import threading
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

from built_windows import made

from lt_modprof.options import Options
from lt_modprof.recording.distributed.ranks import Rank
from lt_modprof.recording.job import Job
from lt_modprof.recording.machine import Machine
from lt_modprof.recording.plan import UpcomingBatches
from lt_modprof.recording.protocols import Loop, Sink
from lt_modprof.recording.run_state import RunState
from lt_modprof.recording.session import Session

STEP_MS = 100.0
PROFILER_MS = 20.0  # that recording adds to a step
EXPORT_MS = 50.0
VALIDATION_MS = 700.0  # for each batch


class Planted(Exception):
    pass


class FakeGpu:
    """Its work takes the clock's time, and is done at once."""

    def __init__(self, run):
        self.run = run

    def is_capturing(self):
        return False

    def is_empty(self):
        return True

    def mark(self, spent=None):
        mark = spent or SimpleNamespace(query=lambda: True, elapsed_time=lambda end: (end.at - mark.at) * 1e3)
        mark.at = self.run.now
        return mark


class FakeWaits(list):
    """Of one step, in seconds."""

    collection_s, collectives, aligns_ranks, is_comparable, has_ended = 0.0, 0, False, True, True

    def seconds(self):
        return self if self.has_ended else None


class FakeWaitTimer:
    """Set `step` to what the running one has waited."""

    def __init__(self):
        self.is_on, self.step = False, FakeWaits()

    def switch_on(self, gpu):
        self.is_on = True

    def switch_off(self):
        self.is_on = False

    def end_step(self):
        step, self.step = self.step, FakeWaits()
        return step


class FakeCapture:
    """Its trace lists what ran in each recorded step. It notes any call that would crash the real one."""

    backlog_ms = 0.0

    def __init__(self, run, stage):
        self.run, self.stage = run, stage
        self.gpu = FakeGpu(run) if run.on_gpu else None
        self.is_open = self.is_recording = self.is_closed = False
        self.steps, self.running = [], None

    def saw(self, what, ms):
        if self.running is not None:
            self.running["work"].append([what, ms])

    def start(self, is_outermost, batches): ...
    def time_compilation(self, begin, end): ...
    def note_batch(self, batch, batch_sampler): ...
    def recompiles(self): ...
    def peak_memory_bytes(self, is_step_end=False): ...
    def begin_range(self, name): ...
    def end_range(self, opened): ...

    def time_waits(self):
        return FakeWaitTimer()

    def step_held_a_pass_without_grad(self):
        return False

    def collective_counts(self):
        return dict(self.run.collectives)

    def locate(self, frames):
        return None, None

    def ran_out_of_memory(self, error):
        return False

    def close(self):
        self.is_closed = True

    def warm_up(self, give_up, options, ranks):
        self.options = options
        self.run.check(not any(each.is_open for each in self.run.captures), "two profilers at once")
        self.run.may_fail("warm_up")
        self.is_open = True

    def has_room_for(self, steps):
        return len(self.steps) + steps <= self.run.room

    def start_recording(self, steps):
        self.run.check(self.is_open and not self.is_recording, "recording without warming up")
        self.run.may_fail("start_recording")
        self.is_recording = True

    def begin_step(self, number):
        if self.is_recording:
            self.running = {"number": number, "work": []}

    def end_step(self):
        if self.running is not None:
            self.steps.append(self.running)
        self.running = None

    def export(self, path, run, weights, hurried):
        self.run.check(len(weights) == len(self.steps) > 0, "weights for other steps")
        self.run.check(run.step == self.steps[0]["number"], "another first step")
        Path(path).write_text(json.dumps({"steps": self.steps, "weights": weights}))
        self.run.may_fail("export")
        self.run.now += EXPORT_MS / 1e3
        self.run.exported.append((run, self.steps))
        return run

    def stop(self):
        self.is_open = self.is_recording = False
        self.steps, self.running = [], None

    def weigh_lasting_cost(self, profile, step_ms):
        return self.run.lasting_ms

    def has_lasting_cost(self):
        return bool(self.run.lasting_ms)


class FakeAnalyser:
    def __init__(self, run):
        self.run, self.is_closed = run, False

    def clean_up_if_killed(self, leftovers): ...
    def warm_up(self): ...
    def kill(self, reason): ...

    def turn(self):
        return nullcontext()

    def analyse(self, raw_trace):
        trace = json.loads(Path(raw_trace).read_text())
        self.run.may_fail("analyse")
        times = [sum(ms for _, ms in step["work"]) for step in trace["steps"]]
        steps = [{"fixed": (STEP_MS / 2, 0), "varying": (ms - STEP_MS / 2, 0)} for ms in times]
        return made(steps, weights=trace["weights"])

    def finish_trace(self, target):
        if target:
            Path(target).write_text("for TensorBoard")

    def close(self):
        self.is_closed = True


class FakeLoop(Loop):
    def __init__(self, run, stage):
        self.run, self.stage = run, stage
        self.length, self.index, self.stopped_at = None, 0, None

    def target(self):
        raise AssertionError("only a real capture needs a model")

    def start(self):
        return self.run.first_step if self.stage == "train" else 0

    def begin_epoch(self):
        return self.run.epoch

    def end_batch(self):
        self.run.may_fail("end_batch")
        self.index += 1

    def upcoming(self, within_epoch):
        run, is_training = self.run, self.stage == "train"
        if self.length is None or not run.tells_lengths:
            return UpcomingBatches(index=self.index, accumulate=run.accumulate if is_training else 1)
        left = self.length - self.index
        if not is_training:
            return UpcomingBatches(left=left, index=self.index, epoch_length=self.length)
        return UpcomingBatches(
            left=left if within_epoch else left + sum(run.epochs[run.epoch + 1 :]),
            index=self.index,
            epoch_length=self.length,
            validate_every=run.validate_every,
            accumulate=run.accumulate,
        )

    def stop(self):
        self.stopped_at = self.stopped_at or self.run.step


class FakeSink(Sink):
    def __init__(self, run):
        self.run = run
        self.logged, self.early, self.budgets, self.shown, self.alerts = [], [], [], [], []

    def log(self, metrics):
        self.run.may_fail("log")
        self.logged.append((self.shown[-1].window, self.run.step, metrics))

    def log_early(self, metrics):
        self.early.append(metrics)

    def log_budget(self, metrics, epoch):
        self.budgets.append((epoch, metrics))

    def logging_step(self):
        return self.run.step

    def show(self, measurement):
        self.shown.append(measurement)

    def send_alerts(self, events):
        self.alerts += events


class FakeRun:
    """One rank's training. `epochs` are their numbers of batches."""

    first_step = 0
    accumulate = 1
    validate_every = None  # batches
    validation_batches = 4
    tells_lengths = True
    on_gpu = False
    lasting_ms = 0.0
    collectives = ()  # pairs of a process group and its count
    room = 1000  # steps in a window
    crash_at = None  # a step, in which the user's code raises

    def __init__(
        self, folder, epochs, options=None, rules=(), rank=None, failures=(), step_ms=None, **traits
    ):
        """`failures` are pairs of a place and a number: that call of it raises."""
        assert all(hasattr(self, name) for name in traits)
        vars(self).update(traits)
        self.now, self.epoch, self.step, self.epochs = 1.0, 0, self.first_step, list(epochs)
        self.step_ms = step_ms or (lambda step: STEP_MS)
        self.failures, self.calls = set(failures), []
        self.captures, self.exported, self.misuses = [], [], []
        self.options = Options.checked(options or {})
        self.state, self.analyser = RunState(self.options, rules), FakeAnalyser(self)
        stages = ["train", "validate"] if "validate" in self.options.stages else ["train"]
        self.loops = {stage: FakeLoop(self, stage) for stage in stages}
        self.sinks = {stage: FakeSink(self) for stage in stages}
        machine = Machine(lambda: self.now, self._new_capture, lambda: self.analyser)
        pairs = [(self.loops[stage], self.sinks[stage]) for stage in stages]
        self.session = Session(Job(str(folder), rank or Rank()), pairs, self.options, self.state, machine)

    @property
    def windows(self):
        """The recorded steps of each of training's."""
        return [[step["number"] for step in steps] for run, steps in self.exported if run.stage == "train"]

    def check(self, condition, misuse):
        """An assertion would end as one of our warnings."""
        if not condition:
            self.misuses.append(misuse)

    def may_fail(self, place):
        self.calls.append(place)
        if (place, self.calls.count(place)) in self.failures:
            raise Planted(place)

    def train(self):
        for _ in self.batches():
            self.await_analyses()
        return self

    def await_analyses(self):
        """So that the speed of threads plays little part. Not for a merge with ranks that may be behind."""
        for recorder in self.session._recorders.values():
            for window in list(recorder.parts.delivery._ended.pending):
                (window.own if self.session.job.rank.connect else window.merged).result(60)

    def batches(self):
        """Yields after each batch, so that several ranks can take turns."""
        try:
            self.session.start()
            yield from self._epochs()
        except Planted as error:
            self.session.close_after(error)
        else:
            self.session.end()

    def _epochs(self):
        session, loop = self.session, self.loops["train"]
        for epoch, length in enumerate(self.epochs):
            self.epoch, loop.length, loop.index = epoch, length, 0
            session.epoch_began(self.epoch)
            for index in range(length):
                is_last = index == length - 1
                self._batch("train", self.step_ms(self.step), is_last)
                if self.validate_every and (index + 1) % self.validate_every == 0:
                    self._validate(more_batches=not is_last)
                yield
                if loop.stopped_at:
                    return
            session.epoch_ended()
            if loop.stopped_at:
                return

    def _validate(self, more_batches):
        if loop := self.loops.get("validate"):
            loop.length, loop.index = self.validation_batches, 0
        self.session.evaluation_started(self.epoch)
        for index in range(self.validation_batches):
            self._batch("validate", VALIDATION_MS, index == self.validation_batches - 1)
        self.session.evaluation_finished(more_batches)

    def _batch(self, stage, ms, is_last):
        self.session.fetch_started()
        self.session.fetch_ended()
        self.session.batch_started("a batch", is_last)
        if stage == "train" and self.step == self.crash_at:
            raise Planted("the user's code")
        self.now += (ms + PROFILER_MS * any(each.is_recording for each in self.captures)) / 1e3
        for capture in self.captures:
            capture.saw(stage, ms)
        self.step += stage == "train"
        self.session.batch_ended(is_last)

    def _new_capture(self, loop, options):
        self.captures.append(FakeCapture(self, loop.stage))
        return self.captures[-1]


class FakeStore:
    """torch.distributed's, in memory."""

    def __init__(self):
        self.values, self.lock = {}, threading.Lock()

    def set(self, key, value):
        self.values[key] = value

    def get(self, key):
        return self.values[key]

    def multi_get(self, keys):
        return [self.values[key] for key in keys]

    def multi_set(self, keys, values):
        self.values.update(zip(keys, values, strict=True))

    def check(self, keys):
        return all(key in self.values for key in keys)

    def delete_key(self, key):
        return self.values.pop(key, None) is not None

    def add(self, key, amount):
        with self.lock:
            total = int(self.values.get(key, 0)) + amount
            self.values[key] = str(total).encode()
            return total

    def append(self, key, value):
        with self.lock:
            self.values[key] = self.values.get(key, b"") + value

    def compare_set(self, key, expected, value):
        with self.lock:
            if self.values.get(key, b"") == expected:
                self.values[key] = value
            return self.values[key]
