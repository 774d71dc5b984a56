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


class _Scheduled(NamedTuple):
    running_ns: int
    queued_ns: int  # it was ready to run, and without a core


class _ThreadTimes(NamedTuple):
    """Since each thread began."""

    cpu_ns: int
    queued_ns: int | None
    others: dict[str, _Scheduled]  # those that may run torch's operators


def _thread_times() -> _ThreadTimes:
    own = _scheduled(str(threading.get_native_id()))
    others = {}
    if own and torch.get_num_threads() > 1:  # an operator waits for the last of its threads
        others = {thread: times for thread in _native_threads() if (times := _scheduled(thread))}
    return _ThreadTimes(time.thread_time_ns(), own.queued_ns if own else None, others)


def _native_threads() -> set[str]:
    """Python's, such as ours, run no part of an operator, and queue whenever torch has all the cores."""
    pythons = {threading.get_native_id(), *(thread.native_id for thread in threading.enumerate())}
    return set(os.listdir("/proc/self/task")) - set(map(str, pythons))


def _scheduled(thread: str) -> _Scheduled | None:
    """Only Linux counts that."""
    try:
        with open(f"/proc/self/task/{thread}/schedstat", "rb", buffering=0) as file:
            running, queued = map(int, file.read(100).split()[:2])
    except (OSError, ValueError):
        return None
    return _Scheduled(running, queued) if running else None  # some kernels and sandboxes give zeros


def _load_between(began: _ThreadTimes, ended: _ThreadTimes) -> HostLoad:
    queued_ms = None
    if began.queued_ns is not None and ended.queued_ns is not None:
        queued_ms = (ended.queued_ns - began.queued_ns) / 1e6
    others = [
        _Scheduled(times.running_ns - earlier.running_ns, times.queued_ns - earlier.queued_ns)
        for thread, times in ended.others.items()
        if (earlier := began.others.get(thread))
    ]
    # Nothing marks torch's own, but they want a core for longer than those of a logger or a store do.
    pool = sorted(others, key=sum, reverse=True)[: torch.get_num_threads() - 1]
    return HostLoad(
        cpu_ms=(ended.cpu_ns - began.cpu_ns) / 1e6,
        queued_ms=queued_ms,
        others_queued_ms=sum(each.queued_ns for each in pool) / 1e6 if pool else None,
    )
