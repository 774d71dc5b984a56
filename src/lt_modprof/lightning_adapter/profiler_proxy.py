"""Stands in for `trainer.profiler` during `fit`. Lightning tells its profiler of every part of a step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from lt_modprof.capture.ranges import is_compiling
from lt_modprof.recording.recorder import Recorder, State
from lt_modprof.schema import ROOT
from lt_modprof.trace import names

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.profilers import Profiler

_FETCH = ".train_dataloader_next"
_MANUAL_STEP = "optimizer_step"
# By an action's kind and hook, as in "[Strategy]DDPStrategy.backward": the range around it.
_RANGES = {
    ("[Strategy", "batch_to_device"): names.TRANSFER_RANGE,
    ("[Strategy", "training_step"): names.module_range(ROOT),
    ("[Strategy", "backward"): names.BACKWARD_RANGE,
    ("[LightningModule", "optimizer_step"): names.OPTIMIZER_RANGE,
}
# `manual_backward` is no action of its own, but it lies between these two.
_BEFORE_BACKWARD = ("[LightningModule", "on_before_backward")
_AFTER_BACKWARD = ("[LightningModule", "on_after_backward")


class ProfilerProxy:
    """Passes everything on to the user's own profiler, and passes for it in `isinstance` and in copies."""

    users_profiler: "Profiler"
    _recorder: Recorder
    _fetch_started: Callable[[], None]
    _is_manual: bool
    _open: dict[str, object]  # by the range's name

    def __init__(self, trainer: "Trainer", recorder: Recorder, fetch_started: Callable[[], None]) -> None:
        vars(self).update(
            users_profiler=trainer.profiler,  # type: ignore[attr-defined]
            _recorder=recorder,
            _fetch_started=fetch_started,
            _is_manual=not trainer.lightning_module.automatic_optimization,
            _open={},
        )

    def profile(self, action_name: str) -> AbstractContextManager[Any]:
        users = self.users_profiler.profile(action_name)
        if is_compiling() or self._recorder.state is not State.RECORDING:
            return users
        return self._in_range(action_name, users)

    def start(self, action_name: str) -> None:
        if action_name.endswith(_FETCH):
            self._fetch_started()
        elif action_name == _MANUAL_STEP and not is_compiling():
            self._open[names.OPTIMIZER_RANGE] = self._recorder.begin_range(names.OPTIMIZER_RANGE)
        self.users_profiler.start(action_name)

    def stop(self, action_name: str) -> None:
        self.users_profiler.stop(action_name)
        if action_name.endswith(_FETCH):
            self._recorder.fetch_ended()
        elif action_name == _MANUAL_STEP and not is_compiling():
            self._recorder.end_range(self._open.pop(names.OPTIMIZER_RANGE, None))

    @contextmanager
    def _in_range(self, action_name: str, users: AbstractContextManager[Any]) -> Iterator[Any]:
        action = _kind_and_hook(action_name)
        opened = self._recorder.begin_range(_RANGES[action]) if action in _RANGES else None
        try:
            with users as given:
                yield given
        finally:
            self._recorder.end_range(opened)
        if self._is_manual and action == _BEFORE_BACKWARD:
            self._open[names.BACKWARD_RANGE] = self._recorder.begin_range(names.BACKWARD_RANGE)
        elif action == _AFTER_BACKWARD:
            self._recorder.end_range(self._open.pop(names.BACKWARD_RANGE, None))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.users_profiler, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.users_profiler, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.users_profiler)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict.get, ({"": self.users_profiler}, "")


def _kind_and_hook(action_name: str) -> tuple[str, str]:
    return action_name.partition("]")[0], action_name.rpartition(".")[2]
