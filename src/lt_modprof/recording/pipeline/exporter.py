"""Writes a window's trace, with all that is known of the run and that torch does not record."""

from collections.abc import Sequence
from typing import IO

from msgspec.structs import replace

from lt_modprof.capture.compiled.inductor import watch_compilation
from lt_modprof.capture.compiled.recompile_log import RecompileLog
from lt_modprof.capture.dataloader import WorkerTap
from lt_modprof.capture.gpu_memory import PeakMemory
from lt_modprof.capture.model_state import measure_state
from lt_modprof.capture.objects_in_use import watch_objects_in_use
from lt_modprof.capture.patches import Patches
from lt_modprof.capture.profiler_run import ProfilerRun
from lt_modprof.errors import warn, warn_on_failure
from lt_modprof.options import RecordingOptions
from lt_modprof.profiles.schema import Run
from lt_modprof.recording.pipeline.window_files import WindowFiles
from lt_modprof.recording.planner import PlannedWindow
from lt_modprof.recording.schedule import step_weights
from lt_modprof.recording.training_loop import TrainingLoop
from lt_modprof.trace.metadata import Metadata


class Exporter:
    """From the moment it is made it follows compilation, peak memory and DataLoader workers."""

    def __init__(
        self,
        loop: TrainingLoop,
        options: RecordingOptions,
        recording_ranks: Sequence[int],
        files: WindowFiles,
        patches: Patches,
    ) -> None:
        self.first_step = 0  # of this call, which may resume a run
        self.epoch: int | None = None
        self.batches = 0  # finished in this call
        self.peak_memory = PeakMemory()
        self.recompiles = RecompileLog(lambda: self.batches)
        self._loop = loop
        self._options = options
        self._recording_ranks = recording_ranks
        self._files = files
        # Now, since the first epoch's workers start before training does.
        self._workers = WorkerTap(patches, loop.is_running) if options.dataloader_workers else None
        self.recompiles.install(patches)
        watch_objects_in_use(patches, finds_optimizers=loop.optimizers is None)
        # On ranks that do not record too, since they fill the compile cache that the others read.
        watch_compilation(patches)

    def export(self, planned: PlannedWindow, window: ProfilerRun, hurried: bool) -> IO[bytes]:
        """Closes the window, and returns its raw trace."""
        loop, cycle = self._loop, self._loop.cycle
        if cycle > 1 and len(set(planned.stepped)) == 1:
            warn(
                f"the optimizer runs once in {cycle} batches, but the window could hold only batches "
                f"{'with' if planned.stepped[0] else 'without'} it, so its cost is not spread over them."
            )
        first = loop.step - len(planned.stepped)
        run = planned.result.run = window.describe(self._run(planned, first))
        lanes = self._workers.lanes(window.began_ns) if self._workers else []
        window.end_step()
        known = Metadata(
            run=run,
            step_weights=tuple(step_weights(planned.stepped, cycle, planned.repeat, first)),
            workers=tuple(lanes),
            recompiles=self.recompiles.so_far(),
            peak_memory_bytes=self.peak_memory.so_far(),
        )
        if self._options.profile_memory:
            with warn_on_failure("measure the parameters and the optimizer's state"):
                state = measure_state(
                    loop.model, window.paths, loop.optimizers, "estimate" if hurried else "whole"
                )
                known = replace(known, state=state)
        return self._files.export(lambda path: window.export(path, known, hurried))

    def _run(self, planned: PlannedWindow, first: int) -> Run:
        loop = self._loop
        return Run(
            stage=loop.stage,
            framework=loop.framework,
            epoch=self.epoch,
            step=first,
            rank=loop.rank.number,
            world_size=loop.rank.world_size,
            expected_ranks=self._options.ranks and tuple(self._recording_ranks),
            batch_shape=planned.batch_shape,
            cold=first == self.first_step,
            repeat=planned.repeat,
        )
