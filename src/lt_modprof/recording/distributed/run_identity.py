"""What tells one run's files from another's, on all its ranks and after it has been resumed."""

import os
import re
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from lt_modprof.recording.distributed.ranks import SHORT_WAIT_S, Channel
from lt_modprof.recording.pipeline.background import LazyTimer

# Lightning's loggers give each resumed part of a run a folder of its own, beside the earlier ones.
_VERSION = re.compile(r"(?<![^/\\])version_\d+(?=[/\\][^/\\]+[/\\]?$)")
_VERSIONS_KEPT = 32
_STORE_KEY = "run_id"


class _Stored(Struct):
    """It becomes a part of paths, so a checkpoint cannot put just anything here."""

    id: Annotated[str, Meta(pattern=r"^[0-9a-f]{12}\Z")]
    versions: list[Annotated[str, Meta(pattern=r"^version_\d+\Z")]]


class RunIdentity(Struct):
    id: str = field(default_factory=lambda: os.urandom(6).hex())
    versions: list[str] = []  # names only, since a whole path may hold a secret
    is_restored: bool = False

    def writes_to(self, dirpath: str) -> None:
        if version := _VERSION.search(dirpath):
            self._set_versions([*self.versions, version[0]])

    def earlier_folders(self, dirpath: str) -> list[str]:
        """Oldest first."""
        folders = (_VERSION.sub(version, dirpath) for version in self.versions)
        return [folder for folder in folders if folder != dirpath]

    def state(self) -> dict[str, Any]:
        return {"id": self.id, "versions": list(self.versions)}

    def restore(self, state: object) -> None:
        stored = msgspec.convert(state, _Stored)
        self.id, self.is_restored = stored.id, True
        # The last is this call's own. Any before it were another run's, or are in the checkpoint too.
        self._set_versions([*stored.versions, *self.versions[-1:]])

    def announce(self, channel: Channel) -> None:
        """For rank 0, since a checkpoint holds only its state."""
        channel.put(_STORE_KEY, self.id.encode())

    def agreed(self, channel: Channel | None) -> "RunIdentity":
        """It may wait for rank 0. Without an answer, this rank's traces only outlast a resume."""
        if channel is None or channel.rank.number == 0 or self.is_restored or channel.is_alone:
            return self
        with suppress(Exception):
            if channel.arrives(_STORE_KEY, LazyTimer().start(), lambda: SHORT_WAIT_S):
                self.id = channel.get(_STORE_KEY).decode()
        return self

    def _set_versions(self, versions: list[str]) -> None:
        self.versions = list(dict.fromkeys(versions))[-_VERSIONS_KEPT:]
