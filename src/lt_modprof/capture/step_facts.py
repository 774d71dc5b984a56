"""Collects, for each recorded step, what a comparison needs and the profiler does not record."""

import os
import threading
import time
from typing import NamedTuple

import torch

from lt_modprof.profiles.schema import BatchSize, HostLoad
from lt_modprof.trace.metadata import StepFacts


class StepFactsLog:
    """For the training thread. `begin_step` and `end_step` read files, so they belong outside the step."""

    def __init__(self, on_cpu: bool) -> None:
        self._on_cpu = on_cpu
        self._began: _ThreadTimes | None = None
        self._batch: BatchSize | None = None
        self._steps: list[StepFacts] = []

    def begin_step(self) -> None:
        self._batch = None
        if self._on_cpu:
            self._began = _thread_times()

    def note_batch(self, size: BatchSize | None) -> None:
        if size is not None:
            self._batch = size.plus(self._batch)

    def end_step(self) -> None:
        load = _load_between(self._began, _thread_times()) if self._began else None
        self._steps.append(StepFacts(self._batch, load))

    def facts(self) -> tuple[StepFacts, ...]:
        return tuple(self._steps)


class _ThreadTimes(NamedTuple):
    """Since each thread began."""

    cpu_ns: int
    queued_ns: int | None
    others_queued_ns: dict[str, int]


def _thread_times() -> _ThreadTimes:
    own = str(threading.get_native_id())
    queued_ns = _queued_ns(own)
    others = {}
    if queued_ns is not None and torch.get_num_threads() > 1:  # an operator waits for the last of its threads
        others = {
            thread: _queued_ns(thread) or 0 for thread in os.listdir("/proc/self/task") if thread != own
        }
    return _ThreadTimes(time.thread_time_ns(), queued_ns, others)


def _queued_ns(thread: str) -> int | None:
    """How long it has been ready to run, and without a core. Only Linux counts that."""
    try:
        with open(f"/proc/self/task/{thread}/schedstat", "rb", buffering=0) as file:
            running, queued = map(int, file.read(100).split()[:2])
    except (OSError, ValueError):
        return None
    return queued if running else None  # some kernels and sandboxes give zeros


def _load_between(began: _ThreadTimes, ended: _ThreadTimes) -> HostLoad:
    queued_ms = None
    if began.queued_ns is not None and ended.queued_ns is not None:
        queued_ms = (ended.queued_ns - began.queued_ns) / 1e6
    others = [ns - began.others_queued_ns.get(thread, ns) for thread, ns in ended.others_queued_ns.items()]
    return HostLoad(
        cpu_ms=(ended.cpu_ns - began.cpu_ns) / 1e6,
        queued_ms=queued_ms,
        others_queued_ms=sum(others) / 1e6 if others else None,
    )
