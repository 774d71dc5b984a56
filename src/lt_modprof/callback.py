"""The Lightning callback: thin hooks over `Fit`."""

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from lightning.pytorch import Callback

from lt_modprof import options
from lt_modprof.analysis.folding import group_names, matches
from lt_modprof.capture import module_tree
from lt_modprof.capture.dataloader import WorkerTap
from lt_modprof.capture.distributed import Group
from lt_modprof.capture.patches import Patches
from lt_modprof.capture.window import Subject
from lt_modprof.errors import InputError, describe, warn, warn_on_failure
from lt_modprof.options import RecordingOptions
from lt_modprof.recording import exchange, trainer_internals
from lt_modprof.recording.delivery import timeout_s
from lt_modprof.recording.fit import Fit
from lt_modprof.recording.monitor import Monitor
from lt_modprof.recording.recorder import PATIENCE_AFTER_EXCEPTION_S, Recorder
from lt_modprof.regression.alerts import Alert, as_rules
from lt_modprof.reporters import text
from lt_modprof.results import Profile, as_profile, load
from lt_modprof.schema import ROOT, ProfileData
from lt_modprof.trace import names, storage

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
        force_eager: Run compiled code eagerly in the window, to see inside it. This can change the numerics.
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
        )
        options.whole_number("top_k", top_k, 1)
        options.whole_number("every_n_epochs", every_n_epochs, 1)
        options.flag("profile_slowdowns", profile_slowdowns)
        if every_n_train_steps is not None and every_n_epochs != 1:
            raise ValueError("every_n_epochs and every_n_train_steps exclude each other")
        timeout_s()
        self._top_k = top_k
        self._every_n_epochs = every_n_epochs
        self._profile_slowdowns = profile_slowdowns
        self._monitor = Monitor(
            top_k, options.patterns("watch", watch), as_rules(alerts), _load_baseline(baseline)
        )
        self._last_profile: Profile | None = None
        self._model_id: int | None = None
        self._patches = Patches()
        self._workers: WorkerTap | None = None
        self._fit: Fit | None = None

    @property
    def last_profile(self) -> Profile | None:
        """The window that was logged last, with all ranks merged."""
        return self._last_profile

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if sum(isinstance(callback, ModuleProfiler) for callback in trainer.callbacks) > 1:
            raise ValueError("a Trainer can have only one ModuleProfiler: two profilers at once crash torch")
        if any(kind.__name__ == "PyTorchProfiler" for kind in type(trainer.profiler).__mro__):
            raise ValueError(
                "ModuleProfiler cannot run beside Trainer(profiler='pytorch'): two profilers crash torch"
            )
        self._options.check_ranks(trainer.world_size)
        if self._model_id != id(pl_module):
            self._model_id = id(pl_module)
            self._monitor.forget()
        if (
            self._options.dataloader_workers
        ):  # now, since the first epoch's workers start before training does
            self._workers = WorkerTap(
                self._patches, lambda: not (trainer.validating or trainer.sanity_checking)
            )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is None:
            self._guarded(self._begin_fit, trainer, pl_module)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._tell_fit(Fit.batch_started, batch)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._tell_fit(Fit.batch_ended)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._tell_fit(Fit.pause)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._tell_fit(Fit.validation_ended)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._tell_fit(Fit.epoch_ended)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._tell_fit(Fit.training_ended)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        fit = self._fit
        self._release()
        if fit is not None and fit.has_profile and self._last_profile is not None and trainer.is_global_zero:
            with warn_on_failure("print the summary"):  # only now is the progress bar out of the way
                _print_summary(self._last_profile, self._top_k, fit.recorder.dirpath)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._release(PATIENCE_AFTER_EXCEPTION_S)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._release()

    def state_dict(self) -> dict[str, Any]:
        with warn_on_failure("save the baseline in the checkpoint"):
            return self._monitor.state_dict()
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with warn_on_failure("restore the baseline from the checkpoint"):
            self._monitor.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes no part in a running fit."""
        return {**vars(self), "_fit": None, "_workers": None, "_patches": Patches()}

    def _keep(self, profile: ProfileData) -> None:
        self._last_profile = as_profile(profile)

    def _release(self, patience_s: float | None = None) -> None:
        fit, self._fit, self._workers = self._fit, None, None
        self._patches.undo()
        if fit is not None:
            fit.recorder.close(patience_s)

    def _tell_fit(self, method: Callable[..., None], *args: object) -> None:
        if self._fit is not None:
            self._guarded(method, self._fit, *args)

    def _guarded(self, action: Callable[..., None], *args: object) -> None:
        """The last line of defence. What can fail on one rank alone is caught further in."""
        try:
            action(*args)
        except Exception as error:
            warn(f"stopped profiling after an unexpected error ({describe(error)}). Training goes on.")
            self._release()

    def _begin_fit(self, trainer: Any, pl_module: Any) -> None:
        strategy = trainer.strategy
        methods = (
            (strategy, "batch_to_device", names.TRANSFER_RANGE),
            (strategy, "training_step", names.module_range(ROOT)),
            (strategy, "backward", names.BACKWARD_RANGE),
            (strategy, "optimizer_step", names.OPTIMIZER_RANGE),
        )
        group = Group(trainer.global_rank, trainer.world_size)
        subject = Subject(pl_module, strategy.root_device, methods)
        dirpath = storage.absolute(self._dirpath or exchange.share_default_folder(group, trainer))
        _, step = trainer_internals.finished_batches(trainer)
        recorder = Recorder(subject, group, self._options, dirpath, self._workers, step)
        self._fit = Fit(
            trainer,
            recorder,
            self._monitor,
            self._options,
            self._every_n_epochs,
            self._profile_slowdowns,
            self._keep,
        )

        def begin_fetch() -> None:
            if recorder.flowing or self in trainer.callbacks:  # the Tuner trains with callbacks taken out
                self._tell_fit(Fit.fetch_began)

        trainer_internals.on_fetch(trainer, self._patches, begin_fetch, recorder.end_fetch)
        trainer_internals.before_validation(trainer, self._patches, partial(self._tell_fit, Fit.pause))
        if trainer.is_global_zero:
            with warn_on_failure("check the module names"):
                _check_patterns(self._monitor, pl_module, self._options.force_eager)


def _check_patterns(monitor: Monitor, model: Any, force_eager: bool) -> None:
    patterns = [("watch", pattern) for pattern in monitor.watch]
    patterns += [("alert", rule.module) for rule in monitor.rules if rule.module is not None]
    if not patterns:
        return
    tree = module_tree.walk(model, force_eager)
    groups = group_names(tree.infos)
    timed = {name for path, _ in tree.timed for name in (path, groups[path])}
    for purpose, pattern in patterns:
        if not any(matches(name, pattern) for name in timed):
            hidden = any(matches(name, pattern) for name in (*groups, *groups.values()))
            reason = "only modules inside a compiled region" if hidden else "no module"
            warn(f"the {purpose} pattern {pattern!r} matches {reason}, so it will have no effect.")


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
