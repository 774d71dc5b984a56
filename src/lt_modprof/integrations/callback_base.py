"""What the callbacks for Lightning and for Hugging Face share: arguments, baselines and the last profile."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

from lt_modprof.api import Profile, load
from lt_modprof.errors import InputError, warn, warn_on_failure
from lt_modprof.integrations import closing_words
from lt_modprof.integrations.patterns import unsure_patterns
from lt_modprof.integrations.spawn_result import SpawnResult
from lt_modprof.integrations.this_machine import this_machine
from lt_modprof.options import Options, optional_path
from lt_modprof.profiles.schema import Stage
from lt_modprof.recording.job import Job
from lt_modprof.recording.protocols import Loop, Sink
from lt_modprof.recording.run_state import RunState
from lt_modprof.recording.session import Session
from lt_modprof.regression.alerts import Alert, as_rules

if TYPE_CHECKING:
    from torch import nn


class CallbackBase:
    def __init__(
        self,
        dirpath: str | os.PathLike | None = None,  # type: ignore[type-arg]
        *,
        wait: int = Options.wait,
        warmup: int = Options.warmup,
        active: int = Options.active,
        top_k: int = Options.top_k,
        every_n_epochs: int | None = Options.every_n_epochs,
        every_n_train_steps: int | None = Options.every_n_train_steps,
        watch: str | Sequence[str] = Options.watch,
        ranks: Literal["all"] | Sequence[int] = Options.ranks,
        keep_last: int | None = Options.keep_last,
        record_shapes: bool = Options.record_shapes,
        profile_memory: bool = Options.profile_memory,
        with_stack: bool = Options.with_stack,
        with_flops: bool = Options.with_flops,
        dataloader_workers: bool = Options.dataloader_workers,
        force_eager: bool = Options.force_eager,
        alerts: Sequence[Alert] = (),
        baseline: str | os.PathLike | Profile | None = None,  # type: ignore[type-arg]
        profile_slowdowns: bool = Options.profile_slowdowns,
        stages: str | Sequence[str] = Options.stages,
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
        options = self._options = Options.checked(locals())
        self._state = RunState(options, as_rules(alerts), _load_baseline(baseline))
        if "train" not in options.stages and (alerts or baseline is not None or profile_slowdowns):
            raise ValueError("alerts, baseline and profile_slowdowns are for training: add 'train' to stages")
        self._spawn_result = SpawnResult()
        self._knows_of_stages = options.stages != ("train",)  # or has trained, or has been told
        self._was_made()

    @property
    def last_profile(self) -> Profile | None:
        """Training's newest window if there is one, else the newest of any stage, with all ranks merged."""
        self._receive_spawned()
        return self._state.last_profile

    def _was_made(self) -> None:
        """For a subclass, which would have to spell out all arguments again to extend `__init__`."""

    def _receive_spawned(self, also_in_child: bool = False) -> None:
        with warn_on_failure("read the spawned processes' profile"):
            if spawned := self._spawn_result.receive(also_in_child):
                self._state.keep(spawned)

    def _begin_call(self, model: "nn.Module", stage: Stage, rank: int, world_size: int) -> list[Stage]:
        """Returns the loops to follow. Training is timed even if only its validation is profiled."""
        self._receive_spawned(also_in_child=True)  # an earlier call's must not pass for newer than this one's
        if stage != "train" and not (self._knows_of_stages or self._state.last_profile) and rank == 0:
            warn(f"only training is profiled. To profile this loop too, pass stages=('train', {stage!r}).")
        self._knows_of_stages = True
        followed: list[Stage] = [stage]
        if stage == "train" and "validate" in self._options.stages:
            followed.append("validate")
        elif stage not in self._options.stages:
            return []
        self._options.check_ranks(world_size)
        for each in followed:
            self._state.follow_model(each, model)
        return followed

    def _new_session(self, job: Job, stages: Sequence[tuple[Loop, Sink]]) -> Session:
        return Session(job, stages, self._options, self._state, this_machine())

    def _check_patterns(self, loop: Loop) -> None:
        with warn_on_failure("check the module names"):
            monitor = self._state.monitors["train"]
            self._state.pattern_warnings = unsure_patterns(monitor, loop.target(), self._options.force_eager)

    def _conclude(self, session: Session, log_folders: Callable[[], Sequence[str]]) -> None:
        """After the session has closed."""
        if session.job.rank.number != 0:
            return
        closing_words.warn_of_unrecorded_stages(session)
        if session.last_profiles() and self._state.last_profile:
            with warn_on_failure("print the summary"):
                self._spawn_result.send(self._state.last_profile)
                closing_words.print_summary(session, self._options.top_k, log_folders())


def _load_baseline(baseline: object) -> Profile | None:
    if isinstance(baseline, Profile):
        return baseline
    path = optional_path("baseline", baseline)
    try:
        return None if path is None else load(path)
    except InputError as error:
        raise ValueError(f"baseline: {error}") from None
