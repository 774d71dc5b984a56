"""`profile()`, for training loops without a trainer."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from lt_modprof.analysis.findings import with_findings
from lt_modprof.api import Profile, as_profile
from lt_modprof.capture.several_models import as_one_model
from lt_modprof.capture.target import Target
from lt_modprof.capture.weight_updates import WeightUpdates
from lt_modprof.errors import warn, warn_on_failure
from lt_modprof.integrations.plain.epoch_batches import EpochBatches
from lt_modprof.integrations.plain.plain_call import PlainCall
from lt_modprof.integrations.plain.plain_loop import Log
from lt_modprof.options import Options, Ranks
from lt_modprof.recording.run_state import RunState
from lt_modprof.regression.alerts import Alert
from lt_modprof.storage import filesystem

if TYPE_CHECKING:
    from torch import nn

_Batch = TypeVar("_Batch")


class profile:
    """Profile any PyTorch loop. Take its batches from `batches()`, or call `step()` after each.

        with profile(model, "runs/modprof") as p:
            for epoch in range(10):
                for batch in p.batches(loader):
                    ...
        print(p.last_profile)

    `model` may be a dict or a list of models. `log` is called on rank 0 with each window's metrics and the
    number of batches so far. The other arguments are those of `ModuleProfiler`.
    """

    def __init__(
        self,
        model: "nn.Module | Mapping[str, nn.Module] | Sequence[nn.Module]",
        dirpath: str | os.PathLike[str] | None = None,
        *,
        wait: int = Options.wait,
        warmup: int = Options.warmup,
        active: int = Options.active,
        top_k: int = Options.top_k,
        every_n_epochs: int | None = Options.every_n_epochs,
        every_n_train_steps: int | None = Options.every_n_train_steps,
        watch: str | Sequence[str] = Options.watch,
        ranks: Ranks = Options.ranks,
        keep_last: int | None = Options.keep_last,
        record_shapes: bool = Options.record_shapes,
        profile_memory: bool = Options.profile_memory,
        with_stack: bool = Options.with_stack,
        with_flops: bool = Options.with_flops,
        dataloader_workers: bool = Options.dataloader_workers,
        force_eager: bool = Options.force_eager,
        alerts: Sequence[Alert] = (),
        baseline: str | os.PathLike[str] | Profile | None = None,
        profile_slowdowns: bool = Options.profile_slowdowns,
        log: Log | None = None,
        log_report: bool = Options.log_report,
    ) -> None:
        self._model = as_one_model(model)
        self._options = Options.checked(locals())
        if log is not None and not callable(log):
            raise TypeError(f"log must be a function of the metrics and the step, not {log!r}")
        self._log = log
        self._dirpath = filesystem.absolute(self._options.dirpath or "modprof")
        self._state = RunState.checked(self._options, alerts, baseline)
        self._should_stop = False
        self._was_evaluating = False  # when the last step ended
        # Inside the `with` block:
        self._call: PlainCall | None = None
        self._epoch: EpochBatches[Any] | None = None
        self._updates: WeightUpdates | None = None

    @property
    def last_profile(self) -> Profile | None:
        """The profile of the last window that ended. Reading it waits for that window's analysis."""
        draft = self._call.session.preview("train") if self._call else None
        return as_profile(with_findings(draft)) if draft else self._state.last_profile

    @property
    def should_stop(self) -> bool:
        """An alert has asked to stop training. It turns true on all ranks at one step."""
        return self._call.loop.should_stop if self._call else self._should_stop

    def __enter__(self) -> "profile":
        if self._call is not None:
            raise RuntimeError("this profile() is in use already")
        self._state.begin_anew()
        target = Target(self._model)
        call = self._call = PlainCall(lambda: target, self._dirpath, self._options, self._state, self._log)
        call.start()
        with warn_on_failure("follow the optimizer's steps"):
            self._updates = WeightUpdates(self._model)
        # Else the first step is not needed, and the plan can wait for what `batches` tells of the epoch.
        if self._options.wait + self._options.warmup < 2 or self._options.every_n_train_steps:
            call.session.step_began()
        return self

    def step(self) -> None:
        """Call after each batch, and after its optimizer step if it has one."""
        if self._epoch is not None and not self._epoch.is_over:
            self._epoch.end_batch()
        else:
            self._end_step(is_last=False)

    def batches(self, source: Iterable[_Batch]) -> Iterator[_Batch]:
        """One epoch. It times each fetch and calls `step()`, and ends early if an alert stops training."""
        call = self._running("batches")
        if self._epoch is not None:
            self._epoch.end()
        epoch = self._epoch = EpochBatches(source, call, self._end_step)
        return epoch

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        call, epoch = self._running("__exit__"), self._epoch
        try:
            if error is None and epoch is not None:
                epoch.end()
        except BaseException as interruption:  # Ctrl-C, while we wait for an analysis
            error = interruption
            raise
        finally:
            self._call = self._epoch = self._updates = None
            self._should_stop = call.loop.should_stop
            call.session.end(error)
        for steps in call.session.unrecorded_stages().values():
            warn(
                f"the loop ended after {steps} calls of step(), before the window began. "
                "Nothing was recorded: lower wait or warmup."
            )

    def _running(self, method: str) -> PlainCall:
        if self._call is None:
            raise RuntimeError(f"{method}() must be called inside the `with` block")
        return self._call

    def _end_step(self, is_last: bool) -> None:
        call = self._running("step")
        has_stepped = self._updates is not None and self._updates.happened()
        has_differentiated = self._updates is not None and self._updates.has_differentiated()
        call.look_at_grad_mode()
        # In the step in which an evaluation begins, the training has come before it.
        is_evaluations_first = call.is_evaluating and not self._was_evaluating
        if has_stepped and not is_evaluations_first:
            call.has_trained()
        self._was_evaluating = call.is_evaluating
        if call.is_evaluating and not (is_evaluations_first and (has_stepped or has_differentiated)):
            return  # it is one of the evaluation's batches
        call.loop.period.position += 1
        if has_stepped:
            call.loop.period.count_step()
        if self._updates is not None and call.loop.step == 0:
            self._updates.choose_parameters()
        call.end_step(is_last)
