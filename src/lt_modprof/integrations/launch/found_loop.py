"""A plain loop that nobody has told us of: its models and its steps are found while it runs."""

import atexit
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable, Hashable
from functools import partial, wraps
from threading import current_thread, get_ident, local, main_thread
from typing import TYPE_CHECKING, Any

from lt_modprof.capture.held_modules import attributes_of
from lt_modprof.capture.live_models import trained_models
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.profiler_run import any_profiler_is_open
from lt_modprof.capture.several_models import Models, named_by_class, names_of_models
from lt_modprof.capture.target import Target
from lt_modprof.errors import InputError, warn
from lt_modprof.integrations.launch.job_reports import JobReports, callbacks_arguments
from lt_modprof.integrations.launch.step_finder import BACKWARD, FETCH, REGULAR, SkippedUpdate, StepFinder
from lt_modprof.integrations.plain.plain_call import PlainCall
from lt_modprof.options import Options
from lt_modprof.recording.pacer import SPARING_PACE
from lt_modprof.recording.run_state import RunState
from lt_modprof.recording.session import Session

if TYPE_CHECKING:
    from torch.optim import Optimizer

_PROFILES_ITSELF = "the job has a profiler of ours already, which keeps its own files and arguments"
_threads_own = local()


class _Token:
    """It is freed on the thread that holds it, as that ends."""


class FoundLoop:
    """Make it at the loop's first backward pass. It ends with the process."""

    def __init__(self, settings: dict[str, Any], began: float, has_fetched: bool) -> None:
        """Raises if this loop is not to be profiled."""
        arguments = callbacks_arguments(settings)
        options = Options.checked(arguments)
        if Session.count:
            raise InputError(_PROFILES_ITSELF)
        if "train" not in options.stages:
            raise InputError(
                "of a loop without a Trainer only training is profiled, and --stages leaves it out"
            )
        self._process, self._thread = os.getpid(), get_ident()
        self._has_ended = self._has_warned = False
        self._optimizers: dict[int, weakref.ref[Optimizer]] = {}
        self._finder = StepFinder(has_fetched)
        self._state = state = RunState.checked(
            options, arguments.get("alerts", ()), arguments.get("baseline")
        )
        dirpath = options.dirpath or settings["folder"]
        self._call = PlainCall(self._target, dirpath, options, state, pace=SPARING_PACE, began=began)
        self._call.on_fetch = partial(self._finder.hear, FETCH)
        self._reports = JobReports(settings["notes"], options.top_k)
        self._gave_up_at: int | None = None  # the step at which the script called `sys.exit` with an error
        self._call.session.patches.wrap(Patch.SCRIPT_EXIT, sys, "exit", self._noting_exit)
        atexit.register(self.end)
        if current_thread() is not main_thread():  # a profiler that outlives its thread crashes the process
            _threads_own.token = token = _Token()
            weakref.finalize(token, self._call.cut).atexit = False
        multiprocessing.util.Finalize(None, self.end, exitpriority=0)  # a forked rank runs no `atexit`
        self._reports.started(self._call.session, state)
        self._call.start()
        self._call.has_trained()

    def trained(self, optimizer: "Optimizer | None", was_skipped: bool) -> None:
        """A step of the optimizer has ended, or with None a backward pass."""
        call = self._call
        sign: Hashable = BACKWARD
        if optimizer is not None:
            key = id(optimizer)
            sign = SkippedUpdate(key) if was_skipped else key
            if key not in self._optimizers:
                self._optimizers[key] = weakref.ref(optimizer, partial(self._optimizers.pop, key))
                call.follow_models()
        if call.is_evaluating:
            call.has_trained()
        end = self._finder.hear(sign)
        if end is None:
            return
        if Session.count > 1:
            raise InputError(_PROFILES_ITSELF)
        call.loop.period = self._finder.period
        call.end_step(False, end is REGULAR)
        if call.loop.should_stop and not self._has_warned:
            self._has_warned = True
            warn("an alert cannot stop a loop that has no Trainer. Training goes on.")

    def end(self) -> None:
        if self._has_ended or os.getpid() != self._process:
            return
        self._has_ended = True
        if get_ident() != self._thread and any_profiler_is_open():  # only its own thread can stop a profiler
            self._reports.gave_up(
                "the process ended while another thread was training, inside the first window"
            )
            return
        if self._gave_up_at == self._call.loop.step:  # else it was caught
            self._call.session.note_failure(SystemExit(1))
        self._call.session.end(getattr(sys, "last_value", None))  # the exception that ends the script
        self._reports.ended(self._call.session, self._state, [])

    def _noting_exit(self, original: Callable[[object], object]) -> Callable[[object], object]:
        @wraps(original)
        def exit(status: object = None, /) -> object:
            if current_thread() is main_thread():
                self._gave_up_at = self._call.loop.step if status else None
            return original(status)

        return exit

    def _target(self) -> Target:
        """Anew each time, since a job may train one model after another."""
        alive = (reference() for reference in list(self._optimizers.values()))
        optimizers = [each for each in alive if each is not None]
        models = trained_models(optimizers)
        if not models:  # it trains bare tensors. Modules that run still get names
            return Target(Models({}), optimizers=optimizers)
        variables = names_of_models(attributes_of(sys.modules.get("__main__")))
        return Target(named_by_class(models, variables), optimizers=optimizers)
