"""`profile()`, for training loops without Lightning's Trainer."""

import os
from types import TracebackType
from typing import TYPE_CHECKING

from lt_modprof import options
from lt_modprof.capture.dataloader import WorkerTap, time_fetches
from lt_modprof.capture.distributed import Group
from lt_modprof.capture.module_tree import check_is_module
from lt_modprof.capture.patches import Patches
from lt_modprof.capture.window import Subject
from lt_modprof.errors import warn, warn_on_failure
from lt_modprof.options import Ranks, RecordingOptions
from lt_modprof.recording.recorder import PATIENCE_AFTER_EXCEPTION_S, Recorder
from lt_modprof.recording.schedule import UpcomingBatches
from lt_modprof.results import Profile, as_profile
from lt_modprof.trace import storage

if TYPE_CHECKING:
    from torch import nn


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
        wait: int = 3,
        warmup: int = 2,
        active: int = 3,
        every_n_train_steps: int | None = None,
        ranks: Ranks = (0,),
        keep_last: int | None = 5,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        dataloader_workers: bool = False,
        force_eager: bool = False,
    ) -> None:
        check_is_module(model)
        self._subject = Subject(model)
        self._dirpath = storage.absolute(options.optional_path("dirpath", dirpath) or "modprof")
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
        self._patches = Patches()
        self._recorder: Recorder | None = None
        self._last_profile: Profile | None = None
        self._awaits_clock = False

    @property
    def last_profile(self) -> Profile | None:
        """The profile of the last window that ended. Reading it waits for that window's analysis."""
        self._collect()
        return self._last_profile

    def __enter__(self) -> "profile":
        if self._recorder is not None:
            raise RuntimeError("this profile() is in use already")
        group = Group.of_this_process()
        self._options.check_ranks(group.world_size)
        workers = WorkerTap(self._patches, lambda: True) if self._options.dataloader_workers else None
        recorder = self._recorder = Recorder(self._subject, group, self._options, self._dirpath, workers)
        time_fetches(self._patches, recorder.begin_fetch, recorder.end_fetch)
        recorder.schedule(UpcomingBatches(left=self._options.every_n_train_steps))
        recorder.resume()
        return self

    def step(self) -> None:
        recorder, period = self._recorder, self._options.every_n_train_steps
        if recorder is None:
            raise RuntimeError("step() must be called inside the `with` block")
        recorder.step()
        if period and recorder.step_number % period == 0:
            self._complete(recorder)
            recorder.clock.reset()
            recorder.clock.begin()
            recorder.schedule(UpcomingBatches(left=period))

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        recorder = self._recorder
        if recorder is None:
            return
        try:
            if error is None:
                recorder.end_window()
                if recorder.plan_was_cut and self.last_profile is None:
                    warn(
                        f"the loop ended after {recorder.step_number} calls of step(), before the window "
                        "began. Nothing was recorded: lower wait or warmup."
                    )
                self._complete(recorder)
        finally:
            self._recorder = None
            self._patches.undo()
            recorder.close(None if error is None else PATIENCE_AFTER_EXCEPTION_S)

    def _collect(self) -> None:
        if self._recorder is not None and self._recorder.has_result:
            with warn_on_failure("collect the profile"):
                data = self._recorder.collect()
                self._awaits_clock = data is not None
                if data is not None:
                    self._last_profile = as_profile(self._recorder.complete(data))

    def _complete(self, recorder: Recorder) -> None:
        """All the steps that belong with the last window have now run."""
        was_collected_early = not recorder.has_result and self._awaits_clock
        self._collect()
        if was_collected_early and self._last_profile is not None:
            with warn_on_failure("save the profile"):
                self._last_profile = as_profile(recorder.complete(self._last_profile))
        self._awaits_clock = False
