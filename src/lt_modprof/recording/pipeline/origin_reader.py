"""Finds out where a run comes from. git runs in the background, and nothing waits for it."""

import os
import re
import shutil
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from datetime import datetime, timezone

from msgspec.structs import replace

from lt_modprof.profiles.origin import Origin

_TIMEOUT_S = 30.0  # `git status` looks at every tracked file, perhaps over a network
_POLL_S = 0.005
_GRACE_S = 0.2
# The user's own git must never find the index locked, and we must start no daemon.
_HARMLESS = ("--no-optional-locks", "--literal-pathspecs", "-c", "core.fsmonitor=false")
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")  # as a hook of git's sets them


class OriginReader:
    """`origin` holds what is known so far. Without git or a repository, the commit stays unknown."""

    def __init__(self, framework_version: str | None, code_path: str | None) -> None:
        """`code_path` is the training script or a folder. With None, git is not asked."""
        started = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        self.origin = Origin(started=started, framework_version=framework_version)
        # Copied here, since the training thread may change it while another reads it.
        self._environment = {key: value for key, value in os.environ.items() if key not in _OTHER_REPOSITORY}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._read, args=(code_path,), name="lt_modprof", daemon=True)
        if code_path is not None:
            with suppress(RuntimeError):  # the process may start no more threads
                self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join(_GRACE_S)

    def _read(self, code_path: str) -> None:
        with suppress(OSError, ValueError):
            path = os.path.realpath(code_path)
            folder, script = (path, "") if os.path.isdir(path) else os.path.split(path)
            commit = self._git(folder, "rev-parse", "--verify", "HEAD").strip().decode()
            if not re.fullmatch(r"[0-9a-f]{40,64}", commit):
                return
            self.origin = replace(self.origin, commit=commit)
            # Other untracked files do not count, since a run's own logs are among them.
            is_untracked = bool(script) and not self._git(folder, "ls-files", "--", script)
            is_dirty = is_untracked or bool(self._git(folder, "status", "--porcelain", "-uno"))
            self.origin = replace(self.origin, dirty=is_dirty)

    def _git(self, folder: str, *arguments: str) -> bytes:
        """The start of its output. Raises OSError for any failure."""
        program = shutil.which("git")
        if program is None:
            raise OSError("no git")
        # DataLoader workers are forked at this very time, and would hold a pipe open for as long as they
        # live. So the output goes to a file, and `close_fds=False` spares Popen a pipe of its own.
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                [program, *_HARMLESS, "-C", folder, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                env=self._environment,
                close_fds=False,
            )
            until = time.monotonic() + _TIMEOUT_S
            while process.poll() is None:
                if self._closed.wait(_POLL_S) or time.monotonic() > until:
                    process.kill()
                    process.wait()
            if process.returncode:
                raise OSError("git failed")
            output.seek(0)
            return output.read(1024)
