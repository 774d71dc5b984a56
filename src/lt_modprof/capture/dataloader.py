"""Sees into DataLoaders without changing them: how long a fetch takes, and what the workers do.

Kineto cannot run in a worker, so each worker notes its ranges on the wall clock instead.
"""

from collections.abc import Callable
from functools import wraps
from multiprocessing.context import get_spawning_popen
from threading import get_ident
from time import time_ns
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.profiler import record_function
from torch.utils.data import DataLoader

from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches
from lt_modprof.capture.span_ring import SpanRing, TimedSpan
from lt_modprof.errors import warn_on_failure
from lt_modprof.trace.metadata import WorkerLane
from lt_modprof.trace.names import WORKER_BATCH, WORKER_COLLATE, WORKER_ITEMS

_MAX_SPANS_IN_TRACE = 50_000
_OWN_SPANS = (WORKER_BATCH, WORKER_ITEMS, WORKER_COLLATE)
# Persistent workers outlive a fit, and go on writing into the ring they were started with.
_rings: "WeakKeyDictionary[DataLoader[Any], SpanRing]" = WeakKeyDictionary()
_taps_ahead: list["WorkerTap"] = []


def time_fetches(patches: Patches, begin: Callable[[], None], end: Callable[[object, object], None]) -> None:
    """`end` is given the batch, or None, and the loader's batch sampler."""
    iterator_class: Any = getattr(torch.utils.data.dataloader, "_BaseDataLoaderIter", None)
    if iterator_class is None:
        return
    original, training_thread = iterator_class.__next__, get_ident()

    @wraps(original)
    def timed_next(iterator: object) -> Any:
        if get_ident() != training_thread:  # a prefetching thread's wait is not the step's
            return original(iterator)
        begin()
        batch = None
        try:
            batch = original(iterator)
        finally:
            end(batch, getattr(iterator, "_index_sampler", None))
        return batch

    patches.set(Patch.LOADER_FETCHES, iterator_class, "__next__", timed_next)


def tap_workers_ahead(patches: Patches) -> None:
    """For a run whose workers start before it does. Its own tap takes over the loaders seen by then."""
    _taps_ahead.append(WorkerTap(patches, is_wanted=lambda: bool(_taps_ahead)))


class WorkerTap:
    """Follows the workers of every loader that is iterated while `is_wanted()`."""

    def __init__(self, patches: Patches, is_wanted: Callable[[], bool]) -> None:
        self._loaders: WeakKeyDictionary[DataLoader[Any], None] = WeakKeyDictionary()
        if _taps_ahead:
            self._loaders.update(_taps_ahead.pop()._loaders)
        original = DataLoader.__iter__

        @wraps(original)
        def tapped_iter(loader: "DataLoader[Any]") -> Any:
            # Chaining at the last moment keeps whatever was set before, such as Lightning's worker seeding.
            with Patches() as for_this_call:
                with warn_on_failure("follow the DataLoader's workers"):
                    if loader.num_workers and is_wanted():
                        init = _WorkerInit(self._ring(loader), loader.worker_init_fn)
                        for_this_call.set(Patch.LOADER_WORKERS, loader, "worker_init_fn", init)
                return original(loader)

        patches.set(Patch.LOADER_WORKERS, DataLoader, "__iter__", tapped_iter)

    def lanes(self, since_ns: int) -> list[WorkerLane]:
        lanes = []
        loaders = list(self._loaders)
        for number, loader in enumerate(loaders):
            ring = _rings[loader]
            allowance = _MAX_SPANS_IN_TRACE // len(loaders) // ring.workers
            for worker in range(ring.workers):
                spans = _latest(
                    _batches(*ring.read(worker)), since_ns, loader.prefetch_factor or 1, allowance
                )
                if spans:
                    lanes.append(WorkerLane(number, worker, tuple(spans)))
        return lanes

    def _ring(self, loader: "DataLoader[Any]") -> SpanRing:
        if loader not in _rings or _rings[loader].workers < loader.num_workers:
            _rings[loader] = SpanRing(loader.num_workers)
        self._loaders[loader] = None
        return _rings[loader]


def _batches(spans: list[TimedSpan], overwritten: bool) -> list[list[TimedSpan]]:
    """Each ends with the span of the whole batch. Only batches that are complete can give a mean."""
    batches: list[list[TimedSpan]] = [[]]
    for span in spans:
        batches[-1].append(span)
        if span[0] == WORKER_BATCH:
            batches.append([])
    del batches[-1]
    if overwritten and batches:
        return batches[1:] or [[span for span in batches[0] if span[0] in _OWN_SPANS]]
    return batches


def _latest(
    batches: list[list[TimedSpan]], since_ns: int, prefetched: int, allowance: int
) -> list[TimedSpan]:
    """The batches made during the window, and those made ahead of it that it used."""
    early = sum(batch[-1][2] < since_ns for batch in batches)
    spans: list[TimedSpan] = []
    for batch in reversed(batches[max(early - prefetched, 0) :]):
        if spans and len(spans) + len(batch) > allowance:
            break
        spans = batch + spans
    return spans


class _WorkerInit:
    def __init__(self, ring: SpanRing | None, users_init: Callable[[int], None] | None) -> None:
        self._ring = ring
        self._users_init = users_init

    def __reduce__(self) -> tuple[Any, ...]:
        # Shared memory can be pickled only for a process that is being started.
        return _WorkerInit, (self._ring if get_spawning_popen() else None, self._users_init)

    def __call__(self, worker: int) -> None:
        if self._users_init is not None:
            self._users_init(worker)
        with warn_on_failure("time a DataLoader worker"):
            if self._ring is not None:
                _time_this_worker(self._ring, worker)


def _time_this_worker(ring: SpanRing, worker: int) -> None:
    patches = Patches()  # for the life of the worker
    enter: Callable[..., Any] = record_function.__enter__
    leave: Callable[..., Any] = record_function.__exit__

    def timed_enter(self: Any) -> Any:
        vars(self).setdefault("modprof_starts", []).append(time_ns())  # as a decorator, it may be re-entered
        return enter(self)

    def timed_exit(self: Any, *exception: Any) -> Any:
        starts = vars(self).get("modprof_starts")
        if starts:
            ring.write(worker, str(self.name), starts.pop(), time_ns())
        return leave(self, *exception)

    def time_fetcher(fetcher: Any) -> None:
        fetch, collate = fetcher.fetch, fetcher.collate_fn
        collate_began = 0

        def timed_collate(items: Any) -> Any:
            nonlocal collate_began
            collate_began = time_ns()
            return collate(items)

        def timed_fetch(index: Any) -> Any:
            began = time_ns()
            batch = fetch(index)
            ended = time_ns()
            ring.write(worker, WORKER_ITEMS, began, max(collate_began, began))
            ring.write(worker, WORKER_COLLATE, max(collate_began, began), ended)
            ring.write(worker, WORKER_BATCH, began, ended)
            return batch

        for_this_fetcher = Patches()  # `patches` would keep each epoch's fetcher alive
        for_this_fetcher.set(Patch.WORKER_FETCHER, fetcher, "fetch", timed_fetch)
        for_this_fetcher.set(Patch.WORKER_FETCHER, fetcher, "collate_fn", timed_collate)

    def timing_fetchers(create: Callable[..., Any]) -> object:
        def create_fetcher(*args: Any, **kwargs: Any) -> Any:
            fetcher = create(*args, **kwargs)
            if hasattr(fetcher, "fetch") and hasattr(fetcher, "collate_fn"):
                time_fetcher(fetcher)
            return fetcher

        return staticmethod(create_fetcher)

    patches.set(Patch.WORKER_RANGES, record_function, "__enter__", timed_enter)
    patches.set(Patch.WORKER_RANGES, record_function, "__exit__", timed_exit)
    kinds = getattr(torch.utils.data, "_DatasetKind", None)
    patches.wrap(Patch.WORKER_FETCHER, kinds, "create_fetcher", timing_fetchers)
