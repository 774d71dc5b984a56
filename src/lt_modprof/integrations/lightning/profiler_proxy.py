"""Stands in for `trainer.profiler` during a run. Lightning tells its profiler of every part of a step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from threading import get_ident
from typing import TYPE_CHECKING, Any

from lt_modprof.capture.dynamo import dynamo_is_watching, is_compiling, uncompiled
from lt_modprof.errors import warn_on_failure
from lt_modprof.integrations.class_names import class_names
from lt_modprof.profiles.schema import ROOT
from lt_modprof.recording.timing.budget import Activity
from lt_modprof.trace import names

if TYPE_CHECKING:
    from lightning.pytorch.profilers import Profiler

    from lt_modprof.integrations.lightning.lightning_call import LightningCall

_FETCHES = (".train_dataloader_next", ".val_next", ".test_next", ".predict_next")
_MANUAL_STEP = "optimizer_step"
_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
# By an action's kind and hook, as in "[Strategy]DDPStrategy.backward": the range around it.
_RANGES = {
    ("[Strategy", "batch_to_device"): names.TRANSFER_RANGE,
    **{("[Strategy", step): names.module_range(ROOT) for step in _STEPS},
    ("[Strategy", "backward"): names.BACKWARD_RANGE,
    ("[LightningModule", "optimizer_step"): names.OPTIMIZER_RANGE,
}
# Hooks of the LightningModule's that lie outside its steps, and so count like a callback's.
_MODULES_CALLBACK_HOOKS = "on_train_"
_NOTHING = nullcontext()


@dataclass(slots=True)
class _Action:
    activity: Activity | None = None
    range_name: str | None = None
    before: Callable[[], None] | None = None
    after: Callable[[], None] | None = None
    prepares_in: str | None = None  # a hook of the user's that makes the batch ready


def stand_in(users_profiler: "Profiler", call: "LightningCall") -> "Profiler":
    """Of a subclass of the user's profiler, and with the same attributes. A copy of it is the user's.

    An object that only claims that class, by `__class__`, makes dynamo fail when it builds its guards.
    """
    proxy, kind = _Proxy(users_profiler, call), type(users_profiler)
    methods = {
        "profile": lambda _, action_name: proxy.profile(action_name),
        "start": lambda _, action_name: proxy.start(action_name),
        "stop": lambda _, action_name: proxy.stop(action_name),
        "__del__": lambda _: None,  # Lightning's would close the user's output
        "__reduce_ex__": lambda _, protocol: (dict.get, ({"": users_profiler}, "")),
    }
    made: Profiler = object.__new__(type(kind.__name__, (kind,), methods))
    made.__dict__ = vars(users_profiler)
    return made


def _is_overridden(owner: object, hook: str) -> bool:
    defined_in = getattr(getattr(owner, hook, None), "__module__", None) or ""
    return owner is not None and not defined_in.endswith((".callbacks.callback", ".core.hooks"))


class _Proxy:
    """Passes everything on to the user's own profiler."""

    def __init__(self, users_profiler: "Profiler", call: "LightningCall") -> None:
        self.users_profiler = users_profiler
        self._call = call
        self._session = call.session
        # The user has none, and Lightning's stand-in would only cost time.
        self._is_idle = type(users_profiler).__name__ == "PassThroughProfiler"
        self._thread = get_ident()
        self._actions: dict[str, _Action] = {}
        self._open: dict[str, object] = {}  # by the range's name
        # A compiled step may fetch, or run the optimizer.
        self._started_unwatched = uncompiled(self._started)
        self._stopped_unwatched = uncompiled(self._stopped)

    def profile(self, action_name: str) -> AbstractContextManager[Any]:
        """Lightning calls this some thirty times a step."""
        # A checkpoint that another thread writes takes none of the run's time.
        if is_compiling() or dynamo_is_watching() or get_ident() != self._thread:
            return self.users_profiler.profile(action_name)
        if (action := self._actions.get(action_name) or self._learn(action_name)) is None:
            return self.users_profiler.profile(action_name)
        if action.prepares_in:
            return self._preparing(action.prepares_in, self.users_profiler.profile(action_name))
        needs_range = action.range_name and self._session.is_recording
        if self._is_idle and not (needs_range or action.before or action.after):
            return action.activity or _NOTHING
        return self._in_full(action, self.users_profiler.profile(action_name))

    def start(self, action_name: str) -> None:
        if not is_compiling():
            (self._started_unwatched if dynamo_is_watching() else self._started)(action_name)
        self.users_profiler.start(action_name)

    def stop(self, action_name: str) -> None:
        self.users_profiler.stop(action_name)
        if not is_compiling():
            (self._stopped_unwatched if dynamo_is_watching() else self._stopped)(action_name)

    def _started(self, action_name: str) -> None:
        if action_name.endswith(_FETCHES):
            self._call.fetch_started()
        elif action_name == _MANUAL_STEP:
            self._begin(names.OPTIMIZER_RANGE)

    def _stopped(self, action_name: str) -> None:
        if action_name.endswith(_FETCHES):
            self._session.fetch_ended()
        elif action_name == _MANUAL_STEP:
            self._end(names.OPTIMIZER_RANGE)

    @contextmanager
    def _in_full(self, action: _Action, users: AbstractContextManager[Any]) -> Iterator[Any]:
        if action.before:
            action.before()
        with self._session.doing(action.activity, action.range_name), users as given:
            yield given
        if action.after:
            action.after()

    @contextmanager
    def _preparing(self, hook: str, users: AbstractContextManager[Any]) -> Iterator[Any]:
        with self._session.preparing(hook), users as given:
            yield given

    def _learn(self, action_name: str) -> _Action | None:
        """None for an action of the user's own, of which there may be any number."""
        if not action_name.startswith(("[", "run_training_", "save_checkpoint")):
            return None
        action = self._actions[action_name] = _Action()
        with warn_on_failure(f"time {action_name}"):
            self._describe(action, action_name)
        return action

    def _describe(self, action: _Action, action_name: str) -> None:
        call, budget = self._call, self._session.budget
        kind, _, rest = action_name.partition("]")
        owner, _, hook = rest.rpartition(".")
        action.range_name = _RANGES.get((kind, hook))
        if action_name == "run_training_epoch":
            action.before, action.after = call.before_epoch, call.after_epochs_batches
        elif action_name == "save_checkpoint":
            action.activity = budget.activity("checkpoint")
        elif hook in names.BATCH_HOOKS:
            holder = call.trainer.lightning_module if kind == "[LightningModule" else call.trainer.datamodule  # type: ignore[attr-defined]
            action.prepares_in = hook if _is_overridden(holder, hook) else None
        elif hook == "on_validation_model_zero_grad":  # the first sign, before validation starts its workers
            action.before = self._session.before_validation
        elif kind == "[LightningModule" and not call.trainer.lightning_module.automatic_optimization:
            # `manual_backward` is no action of its own, but it lies between these two.
            if hook == "on_before_backward":
                action.after = lambda: self._begin(names.BACKWARD_RANGE)
            elif hook == "on_after_backward":
                action.after = lambda: self._end(names.BACKWARD_RANGE)
        if kind == "[Callback":
            self._describe_hook(action, call.callback_named(owner), hook)
        elif kind == "[LightningModule" and hook.startswith(_MODULES_CALLBACK_HOOKS):
            self._describe_hook(action, call.trainer.lightning_module, hook)

    def _describe_hook(self, action: _Action, owner: object, hook: str) -> None:
        if not _is_overridden(owner, hook):
            return
        kinds, name = class_names(owner), type(owner).__name__
        if "ModuleProfiler" in kinds:
            action.activity = self._session.budget.profiler
            return
        budget = self._session.budget
        action.activity = (
            budget.activity("checkpoint") if "Checkpoint" in kinds else budget.activity("callback", name)
        )
        action.range_name = names.CALLBACK_PREFIX + names.escape(name)

    def _begin(self, name: str) -> None:
        self._open[name] = self._session.begin_range(name)

    def _end(self, name: str) -> None:
        self._session.end_range(self._open.pop(name, None))
