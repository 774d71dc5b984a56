"""Turns the Trainer's hooks into calls of a `Session`. It imports neither of Lightning's two packages."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from lt_modprof.errors import warn_on_failure
from lt_modprof.integrations.callback_base import CallbackBase
from lt_modprof.integrations.class_names import class_names
from lt_modprof.integrations.lightning import trackers
from lt_modprof.integrations.lightning.lightning_call import LightningCall
from lt_modprof.integrations.lightning.monitor_gate import check_budget_monitors
from lt_modprof.profiles.schema import Stage

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class LightningHooks(CallbackBase):
    _call: LightningCall | None = None
    _outer_calls: tuple[LightningCall, ...] = ()  # suspended, while one of their hooks has called the Trainer
    _only_evaluates = False  # in the newest call

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        asked = cast("Stage", "train" if stage == "fit" else getattr(stage, "value", stage))
        self._only_evaluates = asked != "train"
        if self._call and asked != "train":
            self._call.session.suspend()
            self._outer_calls += (self._call,)
            self._call = None
        while asked == "train" and (self._call or self._outer_calls):  # a call that ended with no hook
            self._close(hurried=True)
        stages = self._begin_call(pl_module, asked, trainer.global_rank, trainer.world_size)
        if not stages:
            return
        _refuse_other_profilers(trainer)
        if asked == "train":
            check_budget_monitors(trainer)
        with warn_on_failure("set up the profiler"):  # Lightning holds a barrier before it runs a batch
            self._call = LightningCall(trainer, self, stages, self._options, self._new_session)

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._call:
            self._call.session.before_validation()

    def on_sanity_check_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._call and not self._call.has_started:
            budget = self._call.session.budget
            budget.switch(budget.setup)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._call and not self._call.has_started:
            self._call.start()
            if trainer.is_global_zero:
                self._check_patterns(self._call.loops[0])

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._call:
            self._call.training_batch_started(batch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._call:
            self._call.training_batch_ended()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._call:
            self._call.epoch_ended()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._call:
            self._call.session.finish()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Before the LightningModule's hook, which may read the result."""
        self.teardown(trainer, pl_module, "fit")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._call is None:
            return
        if not (self._call.is_fit or self._call.has_started):
            self._call.start()
        self._call.evaluation_started()

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._call:
            self._call.evaluation_batch_started(batch)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._call:
            self._call.evaluation_batch_ended()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._call and self._call.has_started:
            self._call.evaluation_finished()

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        call, self._call = self._call, None
        if call:
            call.session.close_after(exception)
            self._conclude(call.session, lambda: trackers.tensorboard_roots(trainer))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if call := self._close(hurried=trainer.received_sigterm):
            # Only now is the progress bar out of the way.
            self._conclude(call.session, lambda: trackers.tensorboard_roots(trainer))

    def on_init_end(self, *arguments: object, **named: object) -> None:
        """Not Lightning's hook, but the first that Hugging Face's Trainer calls."""
        raise TypeError(
            "ModuleProfiler is for Lightning's Trainer. For Hugging Face's, pass "
            "lt_modprof.huggingface.ModuleProfilerCallback, which takes the same arguments"
        )

    on_train_begin = on_init_end

    def state_dict(self) -> dict[str, Any]:
        return self._state.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._only_evaluates:  # that resumes no run, so its traces are not ours to remove
            state_dict = {key: value for key, value in state_dict.items() if key != "run"}
        self._state.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes no part in a running fit."""
        return {**vars(self), "_call": None, "_outer_calls": ()}

    def _close(self, hurried: bool) -> LightningCall | None:
        call, self._call = self._call, None
        try:
            if call:
                call.session.close(hurried)
        finally:
            if self._outer_calls:
                self._call, self._outer_calls = self._outer_calls[-1], self._outer_calls[:-1]
                self._call.session.unsuspend()
        return call


def _refuse_other_profilers(trainer: Any) -> None:
    if sum(isinstance(callback, LightningHooks) for callback in trainer.callbacks) > 1:
        raise ValueError("a Trainer can have only one ModuleProfiler: two profilers at once crash torch")
    if "PyTorchProfiler" in class_names(trainer.profiler):
        raise ValueError(
            "ModuleProfiler cannot run beside Trainer(profiler='pytorch'): two profilers crash torch"
        )
