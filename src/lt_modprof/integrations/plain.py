"""`profile()`, for training loops without Lightning's Trainer."""

import os
from types import TracebackType
from typing import TYPE_CHECKING

from lt_modprof.analysis.findings import with_findings
from lt_modprof.api import Profile, as_profile
from lt_modprof.capture.dataloader import time_fetches
from lt_modprof.capture.distributed import rank_and_world_size
from lt_modprof.capture.module_tree import check_is_module
from lt_modprof.capture.target import Target
from lt_modprof.errors import warn
from lt_modprof.integrations.this_machine import this_machine
from lt_modprof.options import Options, Ranks
from lt_modprof.recording.distributed.ranks import Rank
from lt_modprof.recording.job import Job
from lt_modprof.recording.protocols import Loop
from lt_modprof.recording.run_state import RunState
from lt_modprof.recording.session import Session
from lt_modprof.storage import filesystem

if TYPE_CHECKING:
    from torch import nn


class PlainLoop(Loop):
    """It tells nothing of its batches."""

    def __init__(self, model: "nn.Module") -> None:
        self._model = model

    def target(self) -> Target:
        return Target(self._model)


class profile:
    """Profile a window of any PyTorch loop. Call `step()` after each batch's optimizer step.

        with profile(model, "runs/modprof") as p:
            for batch in loader:
                ...
                p.step()
        print(p.last_profile)

    The arguments are those of `ModuleProfiler`. There is one window, or one for every
    `every_n_train_steps` batches. Ranks exchange nothing here: `load(dirpath)` merges them.
    """

    def __init__(
        self,
        model: "nn.Module",
        dirpath: str | os.PathLike[str] | None = None,
        *,
        wait: int = Options.wait,
        warmup: int = Options.warmup,
        active: int = Options.active,
        every_n_train_steps: int | None = Options.every_n_train_steps,
        ranks: Ranks = Options.ranks,
        keep_last: int | None = Options.keep_last,
        record_shapes: bool = Options.record_shapes,
        profile_memory: bool = Options.profile_memory,
        with_stack: bool = Options.with_stack,
        with_flops: bool = Options.with_flops,
        dataloader_workers: bool = Options.dataloader_workers,
        force_eager: bool = Options.force_eager,
    ) -> None:
        check_is_module(model)
        self._options = Options.checked(locals())
        self._loop = PlainLoop(model)
        self._dirpath = filesystem.absolute(self._options.dirpath or "modprof")
        self._state = RunState(self._options)
        self._session: Session | None = None  # inside the `with` block

    @property
    def last_profile(self) -> Profile | None:
        """The profile of the last window that ended. Reading it waits for that window's analysis."""
        draft = self._session.preview("train") if self._session else None
        return as_profile(with_findings(draft)) if draft else self._state.last_profile

    def __enter__(self) -> "profile":
        if self._session is not None:
            raise RuntimeError("this profile() is in use already")
        job = Job(self._dirpath, Rank(*rank_and_world_size()))
        self._options.check_ranks(job.rank.world_size)
        self._state = RunState(self._options)
        session = self._session = Session(
            job, [(self._loop, None)], self._options, self._state, this_machine()
        )
        time_fetches(session.patches, session.fetch_started, session.fetch_ended)
        session.start()
        session.resume()
        return self

    def step(self) -> None:
        if self._session is None:
            raise RuntimeError("step() must be called inside the `with` block")
        self._session.batch_ended()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        session, self._session = self._session, None
        if session is None:
            return
        if error is not None:
            session.close_after(error)
            return
        session.end()
        for steps in session.unrecorded_stages().values():
            warn(
                f"the loop ended after {steps} calls of step(), before the window began. "
                "Nothing was recorded: lower wait or warmup."
            )
