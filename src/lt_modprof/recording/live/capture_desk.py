"""Takes the requests of `lt-modprof capture` on rank 0, and says how each is getting on."""

import time
from contextlib import suppress
from time import monotonic

from msgspec.structs import replace

from lt_modprof.errors import InputError, describe
from lt_modprof.profiles.job_status import CaptureReply, CaptureRequest
from lt_modprof.recording.job_log import KEPT
from lt_modprof.recording.recorder import Recorder
from lt_modprof.recording.window import Request, State, Window
from lt_modprof.storage import filesystem, job_files
from lt_modprof.trace.document import encode_profile

_MOST_BYTES = 16_384
_CLOCK_SKEW_S = 600.0
_UNKNOWN_STEP_MS = 100.0
_NO_PROFILE = "the window gave no profile. The epoch or the job ended inside it, or the job's log says why"


class CaptureDesk:
    """One capture at a time. Its methods use the file system, which may be slow."""

    def __init__(self, recorder: Recorder, attempt: str, world_size: int) -> None:
        self.replies: tuple[CaptureReply, ...] = ()
        self._recorder = recorder
        self._attempt = attempt
        self._world_size = world_size
        self._running: CaptureRequest | None = None
        self._given_up_at = 0.0
        self._seen: set[str] = set()
        self._unremoved: object = None  # the last request or problem, whose file may have to stay

    @property
    def is_busy(self) -> bool:
        return self._running is not None

    def take_request(self, dirpath: str, run_id: str) -> None:
        path = job_files.request_path(dirpath, run_id)
        if not filesystem.is_file(path):  # nor a pipe, on which reading would block
            self._unremoved = None
            return
        found: CaptureRequest | str
        try:
            found = job_files.read(path, CaptureRequest, _MOST_BYTES)
        except (InputError, OSError) as error:
            found = f"the request cannot be read: {describe(error)[:200]}"
        is_new, self._unremoved = found != self._unremoved, found
        with suppress(OSError):
            filesystem.remove(path)
            self._unremoved = None
        if is_new and isinstance(found, str):
            self._reply(CaptureReply(None, "refused", found))
        elif is_new and isinstance(found, CaptureRequest):
            self._consider(found)

    def follow(self, dirpath: str, run_id: str, is_last_look: bool) -> None:
        request, window = self._running, self._recorder.parts.schedule.last_capture
        if request is None:
            return
        if window is not None and window.capture_id != request.id:
            window = None
        if window is not None and window.published.done():
            self._running = None
            self._reply(self._answer(request, window, job_files.capture_path(dirpath, run_id)))
        elif is_last_look or monotonic() > self._given_up_at:
            self._running = None
            reason = "the job ended first" if is_last_look else f"no window came in {request.timeout_s:g} s"
            self._reply(CaptureReply(request.id, "failed", reason))
        elif window is not None and window.state is not State.REQUESTED:
            self._reply(CaptureReply(request.id, "analysing" if window.ended_at else "recording"))

    def _consider(self, request: CaptureRequest) -> None:
        if refusal := self._refusal(request):
            is_repeated = request.id in self._seen  # the first one keeps its reply
            self._reply(CaptureReply(None if is_repeated else request.id, "refused", refusal))
            return
        self._seen.add(request.id)
        self._running, self._given_up_at = request, monotonic() + request.timeout_s
        self._reply(CaptureReply(request.id, "waiting"))
        parts = self._recorder.parts
        if isinstance(request.ranks, tuple):
            request = replace(request, ranks=tuple(sorted(set(request.ranks))))
        since = parts.follow_ups.recent_steps_since(self._recorder.step)
        step_ms = min(parts.clock.last_steps_ms(), default=_UNKNOWN_STEP_MS)
        parts.agreement.propose(Request("capture", clock_since=since, capture=request), step_ms)

    def _refusal(self, request: CaptureRequest) -> str | None:
        if request.attempt != self._attempt:
            return "the request is stale: it was meant for the job before it was restarted"
        if time.time() > request.asked_at + request.timeout_s + _CLOCK_SKEW_S:
            return "the request is stale: its time had run out when the job read it"
        if request.id in self._seen:
            return f"the request {request.id} is repeated: it has been taken already"
        if self._running is not None:
            return "another capture is under way"
        if "train" not in self._recorder.parts.options.stages:
            return "the job does not profile training: its `stages` leave that out"
        if self._recorder.is_closed:
            return "the job has stopped profiling. Its log says why"
        if isinstance(request.ranks, tuple) and max(request.ranks) >= self._world_size:
            return f"the job has no rank {max(request.ranks)}: its last is {self._world_size - 1}"
        return None

    def _answer(self, request: CaptureRequest, window: Window, path: str) -> CaptureReply:
        profile = window.published.result()
        if profile is None:
            return CaptureReply(request.id, "failed", _NO_PROFILE)
        try:
            job_files.write_bytes(path, encode_profile(profile, compressed=True))
        except OSError as error:
            return CaptureReply(request.id, "failed", f"the job could not write it ({describe(error)})")
        return CaptureReply(request.id, "done")

    def _reply(self, reply: CaptureReply) -> None:
        others = [each for each in self.replies if each.id != reply.id]
        self.replies = (*others, reply)[-KEPT:]
