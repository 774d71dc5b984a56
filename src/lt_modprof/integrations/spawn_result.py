"""Brings the last profile back from `ddp_spawn`'s rank 0 to the process that called `fit`."""

import os
import tempfile
import weakref
from contextlib import suppress
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from typing import Any

from lt_modprof.profiles.schema import ProfileData
from lt_modprof.trace.document import decode_profile, encode_profile


class SpawnResult:
    """A file with no name, which spawned and forked children inherit. No hook of ours runs in the parent."""

    def __init__(self, inherited: Any = None, parent: int | None = None) -> None:
        self._parent = parent or os.getpid()
        self._descriptor: int | None = inherited and inherited.detach()
        if inherited is None and os.name == "posix":
            with suppress(OSError), tempfile.TemporaryFile() as file:
                self._descriptor = os.dup(file.fileno())
        if self._descriptor is not None:
            weakref.finalize(self, os.close, self._descriptor)

    def send(self, profile: ProfileData) -> None:
        if self._descriptor is not None and os.getpid() != self._parent:
            os.ftruncate(self._descriptor, 0)
            os.pwrite(self._descriptor, encode_profile(profile, compressed=False), 0)

    def receive(self, also_in_child: bool = False) -> ProfileData | None:
        """What a child has sent since the parent last asked."""
        is_parent = os.getpid() == self._parent
        if self._descriptor is None or not (is_parent or also_in_child):
            return None
        if not (size := os.fstat(self._descriptor).st_size):
            return None
        content = os.pread(self._descriptor, size, 0)
        if is_parent:
            os.ftruncate(self._descriptor, 0)
        return decode_profile(content)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._descriptor is None or get_spawning_popen() is None:  # any other copy stands alone
            return SpawnResult, ()
        return SpawnResult, (reduction.DupFd(self._descriptor), self._parent)
