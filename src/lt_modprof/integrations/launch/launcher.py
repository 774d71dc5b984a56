"""Runs the command as a child that cannot tell: same terminal, process group, descriptors and signals."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lt_modprof.integrations.launch import job_notes

_BOOT = Path(__file__).with_name("boot")
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_BROADCAST_S = 0.05  # for a scheduler to get round to all of a job's processes


def run_command(command: Sequence[str], settings: str) -> int:
    """Returns its exit status, or minus the signal that ended it. Raises OSError if it does not start."""
    paths = filter(None, [str(_BOOT), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), job_notes.VARIABLE: settings}
    children: list[subprocess.Popen[bytes]] = []
    numbers = [signal.SIGINT] if sys.platform == "win32" else [getattr(signal, name) for name in _PASSED_ON]
    ignored = [number for number in numbers if signal.getsignal(number) == signal.SIG_IGN]

    def ignore_again() -> None:
        """As under nohup. We still pass them on, since the job may set a handler."""
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)

    prepare = None if sys.platform == "win32" else ignore_again
    with _passing_signals_on(numbers, children):
        children.append(subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare))
        return children[0].wait()


def exit_like(status: int) -> int:
    """A shell or a scheduler must see the signal that ended the command."""
    if status < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core must not replace the job's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status


@contextmanager
def _passing_signals_on(
    numbers: Sequence[int], children: Sequence["subprocess.Popen[bytes]"]
) -> Iterator[None]:
    """Only those that came to us alone. Ctrl-C has reached the child too, and must not come twice."""
    witness = None if sys.platform == "win32" else _Witness(numbers)  # there, Ctrl-C reaches all

    def pass_on(number: int, frame: object) -> None:
        if not children:
            raise SystemExit(128 + number)
        if witness is not None and not witness.also_got(number):
            children[0].send_signal(number)

    earlier = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        if witness is not None:
            witness.close()


class _Witness:
    """An idle process in our group. A signal does not say whether it was sent to the group, but this does."""

    def __init__(self, numbers: Sequence[int]) -> None:
        questions, self._ask = os.pipe()
        self._answers, answer = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        self._process = os.fork()
        if self._process == 0:
            os.close(self._ask)
            while question := os.read(questions, 1):
                is_pending = question[0] in signal.sigpending()
                if is_pending:
                    signal.sigwait([question[0]])
                os.write(answer, bytes([is_pending]))
            os._exit(0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(questions)
        os.close(answer)

    def also_got(self, number: int) -> bool:
        time.sleep(_BROADCAST_S)
        os.write(self._ask, bytes([number]))
        return os.read(self._answers, 1) == b"\1"

    def close(self) -> None:
        os.close(self._ask)
        os.close(self._answers)
        os.waitpid(self._process, 0)
