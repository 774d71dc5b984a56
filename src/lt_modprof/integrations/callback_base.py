"""What the callbacks for Lightning and for Hugging Face share: arguments, baselines and the last profile."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

from lt_modprof.api import Profile
from lt_modprof.errors import warn, warn_on_failure
from lt_modprof.integrations import closing_words
from lt_modprof.integrations.patterns import check_patterns
from lt_modprof.integrations.spawn_result import SpawnResult
from lt_modprof.integrations.this_machine import this_machine
from lt_modprof.options import Options, arguments_doc
from lt_modprof.profiles.schema import Stage
from lt_modprof.recording.job import Job
from lt_modprof.recording.protocols import Loop, Sink
from lt_modprof.recording.run_state import RunState
from lt_modprof.recording.session import Session
from lt_modprof.regression.alerts import Alert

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
        log_report: bool = Options.log_report,
    ) -> None:
        options = self._options = Options.checked(locals())
        self._state = RunState.checked(options, alerts, baseline)
        self._spawn_result = SpawnResult()
        self._knows_of_stages = options.stages != ("train",)  # or has trained, or has been told
        self._was_made()

    __init__.__doc__ = arguments_doc()  # for `help()` and LightningCLI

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
        check_patterns(self._state, loop, self._options)

    def _conclude(self, session: Session, log_folders: Callable[[], Sequence[str]]) -> None:
        """After the session has closed."""
        if session.has_failed or session.job.rank.number != 0:
            return
        closing_words.warn_of_unrecorded_stages(session)
        if session.last_profiles() and self._state.last_profile:
            with warn_on_failure("print the summary"):
                self._spawn_result.send(self._state.last_profile)
                closing_words.print_text(closing_words.summary(session, self._options.top_k, log_folders()))
