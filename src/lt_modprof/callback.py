"""The Lightning callback. It turns the Trainer's hooks into calls of a `Recorder`."""

import os
import shlex
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer

from lt_modprof import options
from lt_modprof.capture.patches import Patches
from lt_modprof.errors import InputError, warn, warn_on_failure
from lt_modprof.lightning_adapter.profiler_proxy import ProfilerProxy
from lt_modprof.lightning_adapter.spawn_result import SpawnResult
from lt_modprof.lightning_adapter.trainer_loop import TrainerLoop
from lt_modprof.options import RecordingOptions
from lt_modprof.recording.monitor import Monitor
from lt_modprof.recording.patterns import Pattern, warn_of_hidden_patterns, warn_of_idle_patterns
from lt_modprof.recording.recorder import Recorder, State
from lt_modprof.regression.alerts import Alert, as_rules
from lt_modprof.reporters import text
from lt_modprof.results import Profile, as_profile, load
from lt_modprof.schema import ProfileData
from lt_modprof.trace import storage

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


class ModuleProfiler(_Callback):
    """Profiles a few whole training steps in each epoch, and logs the slowest modules.

    Logged keys, where `<dev>` is `cuda` if GPU time was measured and `cpu` otherwise:

    - `modprof/<dev>_ms/<module>`: self time of the top modules; also `forward_<dev>_ms`, `backward_<dev>_ms`
    - `modprof/total_<dev>_ms/<module>`: time with children, for `watch`
    - `modprof/step/{wall,cuda,forward,backward,optimizer,communication,data_wait,other}_ms`
    - `modprof/step/host_syncs`, `modprof/overhead_ms`, `modprof/max_regression_pct`

    Args:
        dirpath: Folder or fsspec URL for traces and profiles. Default: `modprof/` in the logger's run folder.
        wait: Batches to let pass before each window.
        warmup: Batches for which the profiler runs and its events are thrown away.
        active: Batches to record.
        top_k: How many modules to log and print.
        every_n_epochs: Record in every n-th epoch, beginning with the first.
        every_n_train_steps: Record every n training batches instead, and log as soon as possible.
        watch: Module names or globs whose time with children is always logged.
        ranks: The ranks that record, or "all".
        keep_last: How many traces to keep for each rank; None keeps all. Saved profiles are always kept.
        record_shapes: Record the operators' input shapes.
        profile_memory: Record allocations.
        with_stack: Record Python stacks.
        with_flops: Count FLOPs, which records shapes too.
        dataloader_workers: Record ranges inside DataLoader workers.
        force_eager: Run compiled code eagerly in the window. This can change the numerics.
        alerts: Rules to check against every window.
        baseline: A profile, or anything `load` takes, to compare with. Default: the run's first windows.
        profile_slowdowns: Open an extra window when steps become lastingly slower, and report the culprit.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike | None = None,  # type: ignore[type-arg]
        *,
        wait: int = 3,
        warmup: int = 2,
        active: int = 3,
        top_k: int = 10,
        every_n_epochs: int = 1,
        every_n_train_steps: int | None = None,
        watch: Sequence[str] = (),
        ranks: Literal["all"] | Sequence[int] = (0,),
        keep_last: int | None = 5,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        dataloader_workers: bool = False,
        force_eager: bool = False,
        alerts: Sequence[Alert] = (),
        baseline: str | os.PathLike | Profile | None = None,  # type: ignore[type-arg]
        profile_slowdowns: bool = False,
    ) -> None:
        self._dirpath = options.optional_path("dirpath", dirpath)
        self._options = RecordingOptions(
            wait=wait,
            warmup=warmup,
            active=active,
            every_n_train_steps=every_n_train_steps,
            ranks=options.rank_numbers(ranks),
            keep_last=keep_last,
            record_shapes=record_shapes,
            profile_memory=profile_memory,
            with_stack=with_stack,
            with_flops=with_flops,
            dataloader_workers=dataloader_workers,
            force_eager=force_eager,
            every_n_epochs=every_n_epochs,
            profile_slowdowns=profile_slowdowns,
        )
        options.whole_number("top_k", top_k, 1)
        self._top_k = top_k
        self._monitor = Monitor(
            top_k, options.patterns("watch", watch), as_rules(alerts), _load_baseline(baseline)
        )
        self._last_profile: Profile | None = None
        self._spawn_result = SpawnResult()
        self._compiled_patterns: list[Pattern] = []  # still to be checked against a profile
        self._model_id: int | None = None
        self._patches = Patches()
        self._loop: TrainerLoop | None = None  # these two for the length of a fit
        self._recorder: Recorder | None = None

    @property
    def last_profile(self) -> Profile | None:
        """The window that was logged last, with all ranks merged."""
        with warn_on_failure("read the spawned processes' profile"):
            if spawned := self._spawn_result.receive():
                self._last_profile = as_profile(spawned)
        return self._last_profile

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        _refuse_other_profilers(trainer)
        self._options.check_ranks(trainer.world_size)
        if self._model_id != id(pl_module):
            self._model_id = id(pl_module)
            self._monitor.forget()
        with warn_on_failure("set up the profiler"):  # Lightning holds a barrier before training starts
            self._loop = TrainerLoop(trainer, self._dirpath, self._keep)
            self._recorder = Recorder(self._loop, self._options, self._monitor)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loop, recorder = self._loop, self._recorder
        self._keep_monitors_alive()
        if loop is None or recorder is None or type(getattr(trainer, "profiler", None)) is ProfilerProxy:
            return

        def fetch_started() -> None:
            # The Tuner trains with the callbacks taken out.
            if recorder.clock.running or self in trainer.callbacks:  # type: ignore[attr-defined]
                loop.in_batch = False
                recorder.fetch_started()

        with warn_on_failure("start the profiler"):
            loop.start()
            recorder.start()
            self._patches.set(trainer, "profiler", ProfilerProxy(trainer, recorder, fetch_started))
            if trainer.is_global_zero:
                self._compiled_patterns = warn_of_idle_patterns(
                    self._monitor, pl_module, self._options.force_eager
                )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._recorder:
            self._recorder.batch_started(batch, trainer.is_last_batch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._recorder and self._loop:
            self._loop.in_batch = True
            self._recorder.batch_ended(trainer.is_last_batch)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder:
            self._recorder.pause()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder and not trainer.sanity_checking:
            self._recorder.validation_ended(more_batches=not trainer.is_last_batch)
        self._keep_monitors_alive()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder and self._loop:
            self._loop.in_batch = False
            self._recorder.epoch_ended()
        self._keep_monitors_alive()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder and self._loop:
            self._recorder.epoch_ended(is_last=True)
            if self._recorder.missed_a_window and not self._loop.last_profile and trainer.is_global_zero:
                warn(
                    "training ended before the first window began, so nothing was recorded. "
                    "Lower wait or warmup."
                )

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loop, profile = self._loop, self._last_profile
        self._close(hurried=trainer.received_sigterm)
        if loop and loop.last_profile and profile and trainer.is_global_zero:
            with warn_on_failure("print the summary"):  # only now is the progress bar out of the way
                self._spawn_result.send(profile)
                _print_summary(profile, self._top_k, loop.dirpath)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(hurried=True)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._close(hurried=False)

    def state_dict(self) -> dict[str, Any]:
        with warn_on_failure("save the baseline in the checkpoint"):
            return self._monitor.state_dict()
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with warn_on_failure("restore the baseline from the checkpoint"):
            self._monitor.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes no part in a running fit."""
        return {**vars(self), "_loop": None, "_recorder": None, "_patches": Patches()}

    def _keep(self, profile: ProfileData) -> None:
        self._spawn_result.receive()  # an earlier fit's, which this one replaces
        self._last_profile = as_profile(profile)
        warn_of_hidden_patterns(self._compiled_patterns, profile)
        self._compiled_patterns = []

    def _keep_monitors_alive(self) -> None:
        if self._loop and (self._recorder is None or self._recorder.state is State.CLOSED):
            self._loop.stand_in_for_monitored_keys()

    def _close(self, hurried: bool) -> None:
        recorder, self._recorder, self._loop = self._recorder, None, None
        self._patches.undo()
        if recorder is not None:
            recorder.close(hurried)


def _refuse_other_profilers(trainer: Any) -> None:
    if sum(isinstance(callback, ModuleProfiler) for callback in trainer.callbacks) > 1:
        raise ValueError("a Trainer can have only one ModuleProfiler: two profilers at once crash torch")
    if any(kind.__name__ == "PyTorchProfiler" for kind in type(trainer.profiler).__mro__):
        raise ValueError(
            "ModuleProfiler cannot run beside Trainer(profiler='pytorch'): two profilers crash torch"
        )


def _print_summary(profile: Profile, top_k: int, dirpath: str) -> None:
    folder = shlex.quote(storage.shortest(dirpath))
    commands = f"Details: lt-modprof report {folder}\nTraces:  tensorboard --logdir {folder}"
    report = f"\n{text.summary(profile, top_k)}\n\n{commands}"
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(report.encode(encoding, "backslashreplace").decode(encoding))


def _load_baseline(baseline: object) -> Profile | None:
    if isinstance(baseline, Profile):
        return baseline
    path = options.optional_path("baseline", baseline)
    try:
        return None if path is None else load(path)
    except InputError as error:
        raise ValueError(f"baseline: {error}") from None
