"""Other processes: scripts that tests run, and the workers that they leave."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

SUPPORT = Path(__file__).parent


@contextmanager
def script(name, *arguments, **environment):
    """Runs a script of this folder, and ends it with all its children afterwards."""
    process = subprocess.Popen(
        [sys.executable, SUPPORT / name, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        env=os.environ | {name: str(value) for name, value in environment.items()},
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def run_script(name, *arguments, **environment):
    with script(name, *arguments, **environment) as process:
        output, _ = process.communicate(timeout=900)
    assert process.returncode == 0, output
    return output


def worker_processes(temporary_folder):
    """The ids of those that were told to clean up in this folder."""

    def command(path):
        try:
            return path.read_bytes()
        except OSError:
            return b""

    mark = bytes(temporary_folder) + b"/lt_modprof-"
    return [int(path.parent.name) for path in Path("/proc").glob("[0-9]*/cmdline") if mark in command(path)]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result
