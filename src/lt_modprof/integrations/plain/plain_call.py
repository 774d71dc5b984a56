"""One run of a loop without a trainer. It is told where steps end, and notices what else lies in them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lt_modprof.capture.dataloader import time_fetches
from lt_modprof.capture.distributed import rank_and_world_size
from lt_modprof.capture.plain_loop_events import PlainLoopEvents, is_grad_enabled
from lt_modprof.capture.several_models import separate_models
from lt_modprof.capture.target import Target
from lt_modprof.errors import warn_on_failure
from lt_modprof.integrations.patterns import check_patterns
from lt_modprof.integrations.plain.plain_loop import FunctionSink, Log, PlainLoop
from lt_modprof.integrations.this_machine import rank_in_trainer, this_machine
from lt_modprof.options import Options
from lt_modprof.recording.job import Job
from lt_modprof.recording.pacer import DEFAULT_PACE, Pace
from lt_modprof.recording.run_state import RunState
from lt_modprof.recording.session import Session

_MOST_CYCLES = 4  # each may cost a window, and some loops accumulate by tokens


class PlainCall:
    """A step that holds an evaluation or a checkpoint is cut: it is neither timed nor recorded.

    That goes only for what the step before did not hold too. A teacher's pass in every step is a part of it.
    """

    def __init__(
        self,
        target: Callable[[], Target],
        dirpath: str,
        options: Options,
        state: RunState,
        log: Log | None = None,
        pace: Pace = DEFAULT_PACE,
        began: float | None = None,
    ) -> None:
        rank = rank_in_trainer(*rank_and_world_size())
        options.check_ranks(rank.world_size)
        self.loop = PlainLoop(target)
        self.is_evaluating = False
        self.follows_loaders = True  # else a fetch belongs to no step
        self.on_fetch: Callable[[], object] = lambda: None
        sink = FunctionSink(log if rank.number == 0 else None, self.loop)
        job = Job(dirpath, rank, pace=pace, began=began)
        self.session = Session(job, [(self.loop, sink)], options, state, this_machine())
        self._options = options
        self._state = state
        self._events = PlainLoopEvents(self.session.patches)
        self._epochs = 0
        self._has_trained = False
        self._evaluates_by_grad_mode = False  # with no `eval()` that we see, as on an average of the weights
        self._is_cut = False
        self._last_step_began_this = False
        self._held: set[str] = set()  # by the running step
        self._usual: set[str] = set()  # what the last step held
        self._cycles = {1}  # that windows have been made for

    def start(self) -> None:
        session = self.session
        session.start()
        session.budget.step_began()
        with warn_on_failure("follow the loop"):
            time_fetches(session.patches, self._loader_fetch_started, self._loader_fetch_ended)
            self._events.around_saving(self._saving)
            self._events.before_leaving_the_group(session.finish)
        self.follow_models()
        if session.job.rank.number == 0:
            check_patterns(self._state, self.loop, self._options)

    def follow_models(self) -> None:
        """Call again when they have changed."""
        with warn_on_failure("follow the model's evaluations"):
            self._events.watch_modes(separate_models(self.loop.target().model), self._mode_changed)

    def begin_epoch(self, length: int | None, index: int, starts_workers: bool) -> None:
        """`index` of its batches have gone by."""
        if self.follows_loaders:  # any fetch so far has begun an epoch of its own
            self.session.epoch_ended()
        loop = self.loop
        loop.length, loop.index = length, index
        self.follows_loaders = True
        self._is_cut = False
        self._held = set()
        self.session.epoch_began(self._epochs, starts_workers)
        self._epochs += 1

    def end_epoch(self) -> None:
        self.follows_loaders = self._last_step_began_this = False
        self.session.epoch_ended()
        self.loop.length = None
        if self.is_evaluating:
            self.session.before_validation()

    def fetch_started(self) -> None:
        if not self._is_cut:
            self.session.fetch_started()

    def look_at_grad_mode(self) -> None:
        """An evaluation that we know only by its lack of gradients ends when they are back."""
        if self._evaluates_by_grad_mode and is_grad_enabled():
            self._end_evaluation()

    def has_trained(self) -> None:
        """A model that trains is not being evaluated, even if it was never switched back."""
        self._has_trained = True
        if self.is_evaluating:
            self._end_evaluation()

    def end_step(self, is_last: bool = False, is_regular: bool = True) -> None:
        """`loop.period` has counted it. One that is not regular stands for no other, and is left out."""
        session, loop = self.session, self.loop
        if not (self._epochs or loop.step):  # the whole run is one epoch, with no number
            session.epoch_began(None)
        if session.is_recording:
            if session.step_held_a_pass_without_grad():
                self.cut()
        elif not (self._is_cut or self._last_step_began_this):
            session.step_began()
            is_regular &= not session.is_recording  # it would be recorded as empty
        if not is_regular:
            session.leave_out_step()
        if loop.period.length not in self._cycles and len(self._cycles) < _MOST_CYCLES:
            self._cycles.add(loop.period.length)
            session.cycle_changed()
        self._is_cut = self.is_evaluating  # the evaluation goes on into the next
        if self._held or self._usual:
            self._usual, self._held = self._held, set()
        self.follows_loaders = True
        self._last_step_began_this = not is_last
        loop.index += 1
        loop.step += 1
        session.batch_ended(is_last or self.is_evaluating)
        if self.is_evaluating:
            session.before_validation()

    def cut(self) -> None:
        self._is_cut = True
        self.session.pause()

    def _cut_unless_usual(self, what: str) -> bool:
        self._held.add(what)
        if what in self._usual:
            return False
        self.cut()
        return True

    def _mode_changed(self, is_training: bool) -> None:
        if is_training and self.is_evaluating:
            self._end_evaluation()
        elif is_training and "evaluation" in self._held:  # only now is it clear that this loop trains
            self._cut_unless_usual("evaluation")
        elif not is_training and not self._has_trained:  # it may be a loop that only infers
            self._held.add("evaluation")
        elif not is_training:
            self._evaluates_by_grad_mode = False
            self._begin_evaluation()

    def _begin_evaluation(self) -> None:
        if self._cut_unless_usual("evaluation"):
            self.is_evaluating = True
            self.session.before_validation()

    def _end_evaluation(self) -> None:
        self.is_evaluating = self._evaluates_by_grad_mode = False
        self.session.budget.step_began()

    @contextmanager
    def _saving(self) -> Iterator[None]:
        self._cut_unless_usual("checkpoint")
        with self.session.budget.activity("checkpoint"):
            yield

    def _loader_fetch_started(self) -> None:
        self.look_at_grad_mode()
        if self._has_trained and not self.is_evaluating and not is_grad_enabled():
            self._begin_evaluation()
            self._evaluates_by_grad_mode = self.is_evaluating
        if self.is_evaluating:
            self.session.before_validation()  # again, as a sign of progress or of a further loader
        elif self.follows_loaders:
            self.on_fetch()
            self.fetch_started()

    def _loader_fetch_ended(self, batch: object, batch_sampler: object) -> None:
        if self.is_evaluating and batch is None:  # the model may never be switched back
            self.session.budget.leave_epoch()
        if self.follows_loaders:
            self.session.fetch_ended(batch, batch_sampler)
