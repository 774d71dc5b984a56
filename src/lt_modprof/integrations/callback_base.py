"""What the callbacks for Lightning and for Hugging Face share: arguments, baselines and the last profile."""

import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from lt_modprof import options
from lt_modprof.api import Profile, as_profile, load
from lt_modprof.errors import InputError, warn, warn_on_failure
from lt_modprof.integrations.spawn_result import SpawnResult
from lt_modprof.options import RecordingOptions
from lt_modprof.profiles.schema import ProfileData, Stage
from lt_modprof.recording.distributed.run_identity import RunIdentity
from lt_modprof.recording.monitor import Monitor
from lt_modprof.recording.patterns import UnsurePattern, unsure_patterns, warn_of_idle_patterns
from lt_modprof.recording.recorder import Recorder
from lt_modprof.recording.training_loop import TrainingLoop
from lt_modprof.regression.alerts import Alert, as_rules
from lt_modprof.reporters import text
from lt_modprof.storage import filesystem

if TYPE_CHECKING:
    from torch import nn


class CallbackBase:
    def __init__(
        self,
        dirpath: str | os.PathLike | None = None,  # type: ignore[type-arg]
        *,
        wait: int = 3,
        warmup: int = 2,
        active: int = 3,
        top_k: int = 10,
        every_n_epochs: int | None = None,
        every_n_train_steps: int | None = None,
        watch: str | Sequence[str] = (),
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
        stages: str | Sequence[str] = ("train",),
    ) -> None:
        """
        Args:
            dirpath: Folder or fsspec URL for traces and profiles. Default: `modprof/` in the run's folder.
            wait: Batches to let pass before each window.
            warmup: Batches for which the profiler runs and its events are thrown away.
            active: Batches to record.
            top_k: How many modules to log and print.
            every_n_epochs: Record in every n-th epoch, beginning with the first. Default: in every epoch,
                except where epochs are so short that this would take over 5% of the run's time.
            every_n_train_steps: Record every n training batches instead, and log as soon as possible.
            watch: Module names or globs whose time with children is always logged.
            ranks: The ranks that record, or "all".
            keep_last: How many traces to keep for each rank; None keeps all. Saved profiles are always kept.
            record_shapes: Record the operators' input shapes.
            profile_memory: Record each module's memory, and what the peak consists of.
            with_stack: Record Python stacks.
            with_flops: Count FLOPs, which records shapes too.
            dataloader_workers: Record ranges inside DataLoader workers.
            force_eager: Run compiled code eagerly in the window. This can change the numerics.
            alerts: Rules to check against every window of training.
            baseline: A profile, or anything `load` takes, to compare with. Default: the run's first windows.
            profile_slowdowns: Open an extra window when steps become lastingly slower, and name the culprit.
            stages: The loops to profile, of "train", "validate", "test" and "predict".
        """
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
        self._stages = options.stage_names(stages)
        watched = options.patterns("watch", watch)
        self._monitors: dict[Stage, Monitor] = {
            "train": Monitor(top_k, watched, as_rules(alerts), _load_baseline(baseline))
        }
        for stage in set(self._stages) - {"train"}:
            self._monitors[stage] = Monitor(top_k, watched, (), None)
        if "train" not in self._stages and (alerts or baseline is not None or profile_slowdowns):
            raise ValueError("alerts, baseline and profile_slowdowns are for training: add 'train' to stages")
        self._last_profile: Profile | None = None
        self._spawn_result = SpawnResult()
        self._identity = RunIdentity()
        self._model_ids: dict[Stage, int] = {}
        self._unsure_patterns: list[UnsurePattern] = []  # still to be checked against a profile
        self._knows_of_stages = self._stages != ("train",)  # or has trained, or has been told

    @property
    def last_profile(self) -> Profile | None:
        """Training's newest window if there is one, else the newest of any stage, with all ranks merged."""
        self._receive_spawned()
        return self._last_profile

    def _receive_spawned(self, also_in_child: bool = False) -> None:
        with warn_on_failure("read the spawned processes' profile"):
            if spawned := self._spawn_result.receive(also_in_child):
                self._keep(spawned)

    def _keep(self, profile: ProfileData) -> None:
        last = self._last_profile
        if profile.run.stage == "train" or last is None or last.run.stage != "train":
            self._last_profile = as_profile(profile)
        warn_of_idle_patterns(self._unsure_patterns, profile)
        self._unsure_patterns = []

    def _begin_call(self, model: "nn.Module", stage: Stage, rank: int, world_size: int) -> None:
        self._receive_spawned(also_in_child=True)  # an earlier call's must not pass for newer than this one's
        if stage != "train" and not (self._knows_of_stages or self._last_profile) and rank == 0:
            warn(f"only training is profiled. To profile this loop too, pass stages=('train', {stage!r}).")
        self._knows_of_stages = True
        if not (stages := self._stages_in(stage)):
            return
        self._options.check_ranks(world_size)
        for each in stages:  # testing a copy of the model must not cost training its baseline
            if self._model_ids.get(each) != id(model):
                self._model_ids[each] = id(model)
                self._monitors[each].forget()
                if each == "train":
                    self._identity = RunIdentity()

    def _stages_in(self, call: Stage) -> list[Stage]:
        """The loops to follow in one call. Training is timed even if only validation is profiled."""
        if call == "train" and "validate" in self._stages:
            return ["train", "validate"]
        return [call] if call in self._stages else []

    def _new_recorder(self, loop: TrainingLoop) -> Recorder:
        chosen = self._options
        loop.identity = self._identity
        loop.identity.writes_to(loop.dirpath)
        if loop.stage != "train":  # its adapter chooses the passes, and each gets one window
            chosen = replace(chosen, every_n_epochs=1, every_n_train_steps=None, profile_slowdowns=False)
        loop.is_profiled = loop.stage in self._stages
        if not loop.is_profiled:
            return Recorder(loop, replace(chosen, dataloader_workers=False, profile_slowdowns=False))
        return Recorder(loop, chosen, self._monitors[loop.stage])

    def _check_patterns(self, loop: TrainingLoop) -> None:
        with warn_on_failure("check the module names"):
            monitor, force_eager = self._monitors["train"], self._options.force_eager
            self._unsure_patterns = unsure_patterns(monitor, loop, force_eager)

    def _conclude(self, loops: Sequence[TrainingLoop]) -> None:
        """Prints the summary of the first loop that has a profile."""
        profiled = [(loop, loop.last_profile) for loop in loops if loop.last_profile]
        if not profiled or loops[0].rank.number != 0:
            return
        with warn_on_failure("print the summary"):
            self._spawn_result.send(self._last_profile or profiled[0][1])
            folder = shlex.quote(filesystem.shortest(loops[0].dirpath))
            flags = ["" if loop.stage == "train" else f" --stage {loop.stage}" for loop, _ in profiled]
            lines = [f"Details: lt-modprof report {folder}{flag}" for flag in flags]
            lines.append(
                f"Charts:  {_tensorboard_command(loops[0].tensorboard_folders())}  # the Modules tab"
            )
            report = "\n".join(["", text.summary(profiled[0][1], self._top_k), "", *lines])
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
            print(report.encode(encoding, "backslashreplace").decode(encoding))

    def _state(self) -> dict[str, Any]:
        with warn_on_failure("save the baseline in the checkpoint"):
            states = {stage: monitor.state_dict() for stage, monitor in self._monitors.items()}
            return (
                states.pop("train") | {"run": self._identity.state()} | ({"stages": states} if states else {})
            )
        return {}

    def _load_state(self, state: dict[str, Any]) -> None:
        with warn_on_failure("tell from the checkpoint which traces are this run's"):
            if "run" in state:
                self._identity.restore(state["run"])
        with warn_on_failure("restore the baseline from the checkpoint"):
            for stage, stored in {"train": state, **state.get("stages", {})}.items():
                if stage in self._monitors:
                    self._monitors[stage].load_state_dict(stored)


def _tensorboard_command(folders: Sequence[str]) -> str:
    outermost = [
        filesystem.shortest(folder)
        for folder in dict.fromkeys(folders)
        if not any(folder.startswith(filesystem.join(other, "")) and folder != other for other in folders)
    ]
    if len(outermost) == 1:
        return f"tensorboard --logdir {shlex.quote(outermost[0])}"
    return f"tensorboard --logdir_spec {shlex.quote(','.join(outermost))}"


def _load_baseline(baseline: object) -> Profile | None:
    if isinstance(baseline, Profile):
        return baseline
    path = options.optional_path("baseline", baseline)
    try:
        return None if path is None else load(path)
    except InputError as error:
        raise ValueError(f"baseline: {error}") from None
