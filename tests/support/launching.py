"""Commands under `lt-modprof run`, as users start them."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

JOBS = Path(__file__).with_name("jobs")
RUN = [sys.executable, "-m", "lt_modprof", "run"]


@contextmanager
def started(command, folder, **environment):
    """In a process group of its own, as a shell would have it."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        list(map(str, command)),
        cwd=folder,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        **pipes,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finished(command, folder, given="", **environment):
    with started(command, folder, **environment) as process:
        output, errors = process.communicate(given, timeout=600)
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def launched(folder, *command, flags=(), given="", **environment):
    return finished([*RUN, *flags, "--", *command], folder, given, **environment)


def seen_on_two_ranks(folder, script, **environment):
    """What rank 0 of a script in this folder wrote."""
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    result = finished([sys.executable, *torchrun, Path(__file__).with_name(script)], folder, **environment)
    assert result.returncode == 0, result.stderr
    assert not [line for line in our_lines(result) if "straggler" in line]
    return json.loads((folder / "seen0").read_text())


def our_lines(result):
    """Warnings and the launcher's own remarks."""
    return [line for line in result.stderr.splitlines() if "lt_modprof: " in line or "lt-modprof: " in line]
