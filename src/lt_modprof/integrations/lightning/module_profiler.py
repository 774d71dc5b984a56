"""The Lightning callback. It turns the Trainer's hooks into calls of a `Recorder`."""

from time import perf_counter
from typing import TYPE_CHECKING, Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from lt_modprof.errors import warn_on_failure
from lt_modprof.integrations.callback_base import CallbackBase
from lt_modprof.integrations.class_names import class_names
from lt_modprof.integrations.lightning.evaluation_loop import EvaluationLoop
from lt_modprof.integrations.lightning.fit_loop import TrainerLoop, check_budget_monitors
from lt_modprof.integrations.lightning.lightning_run import TrainerRun
from lt_modprof.profiles.schema import Stage

if TYPE_CHECKING:
    _Callback = Callback
else:
    try:
        from pytorch_lightning import Callback as _StandaloneCallback
    except Exception:  # it is optional, and a stale copy can fail in any way
        _Callback = Callback
    else:

        class _Callback(Callback, _StandaloneCallback):
            """Each of Lightning's two packages refuses the other's callbacks."""


class ModuleProfiler(CallbackBase, _Callback):
    """Profiles a few whole training steps in each epoch, and logs the slowest modules.

    Logged keys, where `<dev>` is `cuda` if GPU time was measured and `cpu` otherwise:

    - `modprof/<dev>_ms/<module>`: self time of the top modules; also `forward_<dev>_ms`, `backward_<dev>_ms`
    - `modprof/total_<dev>_ms/<module>`: time with children, for `watch`
    - `modprof/step/{wall,cuda,forward,backward,optimizer,communication,data_wait,preparation,other}_ms`
    - `modprof/step/{host_syncs,samples_per_s,tokens_per_s,peak_memory_mib}`
    - `modprof/epoch/<kind>_s`: the epoch's time in training, data, validation, checkpoints and so on
    - `modprof/overhead_ms`, `modprof/max_regression_pct`
    """

    _run: TrainerRun | None = None  # for the length of a call of the Trainer
    _outer_runs: tuple[TrainerRun, ...] = ()  # suspended, while one of their hooks has called the Trainer
    _call_began: float | None = None
    _only_evaluates = False  # in the newest call

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        asked = cast("Stage", "train" if stage == "fit" else getattr(stage, "value", stage))
        began, self._call_began = self._call_began or perf_counter(), None
        self._only_evaluates = asked != "train"
        if self._run and asked != "train":
            self._run.suspend()
            self._outer_runs += (self._run,)
            self._run = None
        while asked == "train" and (self._run or self._outer_runs):  # a call that ended with no hook
            self._close(hurried=True)
        self._begin_call(pl_module, asked, trainer.global_rank, trainer.world_size)
        if not (stages := self._stages_in(asked)):
            return
        _refuse_other_profilers(trainer)
        if asked == "train":
            check_budget_monitors(trainer)
        with warn_on_failure("set up the profiler"):  # Lightning holds a barrier before it runs a batch
            loops = [
                (TrainerLoop if each == "train" else EvaluationLoop)(trainer, each, self._dirpath, self._keep)
                for each in stages
            ]
            self._run = TrainerRun(trainer, self, loops, self._new_recorder, began)

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.before_validation()

    def on_sanity_check_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run and not self._run.has_started:
            self._run.budget.switch(self._run.budget.setup)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._run and (recorder := self._run.recorder):
            recorder.batch_started(batch, trainer.is_last_batch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._run and (recorder := self._run.recorder):
            self._run.loops[0].in_batch = True
            recorder.batch_ended(trainer.is_last_batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.loops[0].in_batch = False
            if self._run.recorder:
                self._run.recorder.epoch_ended()
            self._run.show_monitored_budget()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.finish()
            self._run.log_budget()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.teardown(
            trainer, pl_module, "fit"
        )  # before the LightningModule's hook, which may read the result

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (run := self._run):
            return
        if run.loops[0].stage != "train":
            self._start(trainer)
            if run.starts_workers(getattr(trainer, "_active_loop", None)):  # private
                run.budget.switch(run.budget.worker_start)
        # A callback may run any loop at any time, the sanity check too.
        is_wanted = run.has_started and run.loops[-1].is_running()
        run.evaluation_started(trainer.current_epoch if is_wanted else None)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._run and (recorder := self._run.recorder):
            recorder.batch_started(batch, self._run.is_last_evaluation_batch)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._run and (recorder := self._run.recorder):
            recorder.batch_ended(self._run.is_last_evaluation_batch)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (run := self._run) and run.has_started:
            run.evaluation_finished(more_batches=not trainer.is_last_batch)
            if trainer.is_last_batch:
                run.show_monitored_budget()

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        run, self._run = self._run, None
        if run:
            run.close_after(exception)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if run := self._close(hurried=trainer.received_sigterm):
            self._conclude(run.loops)  # only now is the progress bar out of the way

    def on_init_end(self, *arguments: object, **named: object) -> None:
        """Not Lightning's hook, but the first that Hugging Face's Trainer calls."""
        raise TypeError(
            "ModuleProfiler is for Lightning's Trainer. For Hugging Face's, pass "
            "lt_modprof.huggingface.ModuleProfilerCallback, which takes the same arguments"
        )

    on_train_begin = on_init_end

    def state_dict(self) -> dict[str, Any]:
        return self._state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._only_evaluates:  # that resumes no run, so its traces are not ours to remove
            state_dict = {key: value for key, value in state_dict.items() if key != "run"}
        self._load_state(state_dict)

    def __setattr__(self, name: str, value: object) -> None:
        # Lightning sets this first thing in a call. Our first hook comes only after the data module's setup.
        if name == "log":
            self._call_began = perf_counter()
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes no part in a running fit."""
        return {**vars(self), "_run": None, "_outer_runs": (), "_call_began": None}

    def _start(self, trainer: Trainer) -> None:
        if self._run and not self._run.has_started:
            self._run.start()
            if trainer.is_global_zero and self._run.loops[0].stage == "train":
                self._check_patterns(self._run.loops[0])

    def _close(self, hurried: bool) -> TrainerRun | None:
        run, self._run = self._run, None
        try:
            if run:
                run.close(hurried)
        finally:
            if self._outer_runs:
                self._run, self._outer_runs = self._outer_runs[-1], self._outer_runs[:-1]
                self._run.resume()
        return run


def _refuse_other_profilers(trainer: Any) -> None:
    if sum(isinstance(callback, ModuleProfiler) for callback in trainer.callbacks) > 1:
        raise ValueError("a Trainer can have only one ModuleProfiler: two profilers at once crash torch")
    if "PyTorchProfiler" in class_names(trainer.profiler):
        raise ValueError(
            "ModuleProfiler cannot run beside Trainer(profiler='pytorch'): two profilers crash torch"
        )
