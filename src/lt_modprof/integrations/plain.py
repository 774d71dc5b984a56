"""`profile()`, for training loops without Lightning's Trainer."""

import os
from types import TracebackType
from typing import TYPE_CHECKING

from lt_modprof import options
from lt_modprof.api import Profile, as_profile
from lt_modprof.capture.dataloader import time_fetches
from lt_modprof.capture.distributed import rank_and_world_size
from lt_modprof.capture.module_tree import check_is_module
from lt_modprof.capture.patches import Patches
from lt_modprof.errors import warn
from lt_modprof.options import Ranks, RecordingOptions
from lt_modprof.recording.distributed.ranks import Rank
from lt_modprof.recording.out_of_memory import close_after
from lt_modprof.recording.recorder import Recorder
from lt_modprof.recording.training_loop import TrainingLoop
from lt_modprof.storage import filesystem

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
        self._model = model
        self._dirpath = filesystem.absolute(options.optional_path("dirpath", dirpath) or "modprof")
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
        self._loop: TrainingLoop | None = None
        self._recorder: Recorder | None = None  # inside the `with` block

    @property
    def last_profile(self) -> Profile | None:
        """The profile of the last window that ended. Reading it waits for that window's analysis."""
        newest = (self._recorder and self._recorder.preview()) or (self._loop and self._loop.last_profile)
        return as_profile(newest) if newest else None

    def __enter__(self) -> "profile":
        if self._recorder is not None:
            raise RuntimeError("this profile() is in use already")
        rank = Rank(*rank_and_world_size())
        self._options.check_ranks(rank.world_size)
        self._loop = TrainingLoop(self._model, rank, self._dirpath)
        recorder = self._recorder = Recorder(self._loop, self._options)
        time_fetches(self._patches, recorder.fetch_started, recorder.fetch_ended)
        recorder.start()
        recorder.resume()
        return self

    def step(self) -> None:
        if self._recorder is None:
            raise RuntimeError("step() must be called inside the `with` block")
        self._recorder.batch_ended()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        recorder, loop, self._recorder = self._recorder, self._loop, None
        self._patches.undo()
        if recorder is None or loop is None:
            return
        if error is not None:
            close_after(error, [recorder], recorder, lambda: recorder.close(hurried=True))
            return
        hurried = True
        try:
            recorder.epoch_ended(is_last=True)
            hurried = False
            if recorder.missed_a_window and loop.last_profile is None:
                warn(
                    f"the loop ended after {loop.step} calls of step(), before the window began. "
                    "Nothing was recorded: lower wait or warmup."
                )
        finally:
            recorder.close(hurried)
