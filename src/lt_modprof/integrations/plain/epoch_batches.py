"""The iterator behind `profile.batches`."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from typing import TypeVar

from lt_modprof.integrations.plain.plain_call import PlainCall

_Batch = TypeVar("_Batch")


class EpochBatches(Iterator[_Batch]):
    """No generator: one would be closed while an exception passes, and could not tell that from a `break`.

    So an epoch that is left early ends only when the next begins, or the block ends.
    """

    def __init__(self, source: Iterable[_Batch], call: PlainCall, end_step: Callable[[bool], None]) -> None:
        self.is_over = False
        self._source = source
        self._call = call
        self._end_step = end_step
        self._iterator: Iterator[_Batch] | None = None
        self._length: int | None = None
        self._fetched = 0
        self._has_begun = False  # as an epoch of training, which a pass in evaluation mode never does
        self._has_running_batch = False
        with suppress(TypeError):  # a DataLoader over a stream has the method, and no length
            self._length = len(self)

    def __len__(self) -> int:
        """For a progress bar."""
        if not isinstance(self._source, Sized):
            raise TypeError(f"a {type(self._source).__name__} has no length")
        return len(self._source)

    def __next__(self) -> _Batch:
        self.end_batch()
        if not self.is_over and self._call.loop.should_stop:
            self.end()
        if self._call.loop.should_stop:
            raise StopIteration
        is_timed = not self.is_over and self._begin_unless_evaluating(self._fetched)
        # After what the length says is the last batch, a fetch would begin a step that never comes.
        is_timed = is_timed and self._fetched != self._length
        self._call.follows_loaders = is_timed
        try:
            batch = self._fetch() if not is_timed else self._timed_fetch()
        except StopIteration:
            self.end()
            raise
        self._fetched += 1
        self._has_running_batch = not self.is_over
        return batch

    def end_batch(self) -> None:
        """Safe to repeat, so the loop may also call `step()` itself."""
        if not self._has_running_batch:
            return
        self._has_running_batch = False
        if not self._has_begun and self._begin_unless_evaluating(self._fetched - 1):
            self._call.cut()  # the loop's own body has switched the model back, after the fetch
        if self._has_begun:
            self._end_step(self._fetched == self._length)

    def end(self) -> None:
        if self.is_over:
            return
        self.is_over = True
        if self._has_running_batch and self._has_begun:  # after a `break`, anything may have run in it
            self._call.cut()
            self._end_step(True)
        self._has_running_batch = False
        if self._has_begun:
            self._call.end_epoch()

    def _begin_unless_evaluating(self, index: int) -> bool:
        self._call.look_at_grad_mode()
        if not self._has_begun and not self._call.is_evaluating:
            self._has_begun = True
            self._call.begin_epoch(self._length, index, starts_workers=index == 0 and self._starts_workers())
        return self._has_begun

    def _starts_workers(self) -> bool:
        keeps_them = getattr(self._source, "persistent_workers", False) and self._call.loop.step > 0
        return bool(getattr(self._source, "num_workers", 0)) and not keeps_them

    def _timed_fetch(self) -> _Batch:
        self._call.fetch_started()
        batch = None
        try:
            batch = self._fetch()
        finally:
            self._call.session.fetch_ended(batch, getattr(self._source, "batch_sampler", None))
        return batch

    def _fetch(self) -> _Batch:
        if self._iterator is None:
            self._iterator = iter(self._source)
        return next(self._iterator)
