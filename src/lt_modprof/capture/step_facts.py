"""Collects, for each recorded step, what a comparison needs and the profiler does not record."""

from lt_modprof.capture.host_load import HostWatch
from lt_modprof.profiles.schema import BatchSize, HostLoad
from lt_modprof.trace.metadata import StepFacts


class StepFactsLog:
    """`begin_step` and `end_step` belong outside the step's range: on a CPU they take 0.3 ms each."""

    def __init__(self, on_cpu: bool) -> None:
        self._host = HostWatch() if on_cpu else None
        self._batch: BatchSize | None = None
        self._steps: list[tuple[BatchSize | None, HostLoad | None, tuple[int, int]]] = []

    def begin_step(self) -> None:
        self._batch = None
        if self._host:
            self._host.begin_step()

    def note_batch(self, size: BatchSize | None) -> None:
        """The step's first batch counts."""
        self._batch = self._batch or size

    def end_step(self) -> None:
        load, bounds = self._host.end_step() if self._host else (None, (0, 0))
        self._steps.append((self._batch, load, bounds))

    def close(self) -> None:
        if self._host:
            self._host.close()

    def facts(self) -> tuple[StepFacts, ...]:
        self.close()
        return tuple(
            StepFacts(batch, load, self._host.waits(*bounds) if self._host else ())
            for batch, load, bounds in self._steps
        )
