"""Waits in each process for a plain loop to train. Until one does, it loads nothing and starts nothing."""

from time import perf_counter
from typing import TYPE_CHECKING, Any

from lt_modprof.capture.patches import Patches
from lt_modprof.integrations.launch import job_notes

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from lt_modprof.integrations.launch.found_loop import FoundLoop


class LoopWatch:
    """The listener of `TrainingSigns`."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._began = perf_counter()
        self._loop: FoundLoop | None = None
        self._is_aside = self._has_fetched = False
        self._patches = Patches()

    def torch_was_imported(self) -> None:
        if self._settings["arguments"].get("dataloader_workers"):  # they start before the first backward
            from lt_modprof.capture.dataloader import tap_workers_ahead

            tap_workers_ahead(self._patches)

    def will_compile(self) -> None:
        """Graphs are compiled in the first forward pass, and so before there is a session."""
        try:
            from lt_modprof.capture.compiled.inductor import watch_compilation

            watch_compilation(self._patches)
        except Exception as error:
            self._give_up(error)

    def loader_began(self) -> None:
        self._has_fetched = True

    def trained(self, optimizer: "Optimizer | None", was_skipped: bool) -> None:
        try:
            if not self._is_aside:
                (self._loop or self._found_loop()).trained(optimizer, was_skipped)
        except Exception as error:
            self._give_up(error)

    def stand_aside(self) -> None:
        """For good: a Trainer has our callback, or the job profiles itself."""
        self._is_aside = True
        if self._loop is not None:
            self._loop.end()

    def _found_loop(self) -> "FoundLoop":
        from lt_modprof.integrations.launch.found_loop import FoundLoop

        self._loop = FoundLoop(self._settings, self._began, self._has_fetched)
        return self._loop

    def _give_up(self, error: Exception) -> None:
        from lt_modprof.errors import describe

        self.stand_aside()
        job_notes.add(self._settings["notes"], job_notes.Note("reason", describe(error)))
