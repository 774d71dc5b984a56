"""Two real ranks of jobs/steered_job.py under `lt-modprof run`, and what an operator does with them."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

from launching import JOBS, RUN
from processes import until

from lt_modprof.errors import InputError
from lt_modprof.storage import job_files

STALL_S = 2.5


class SteeredJob:
    def __init__(self, folder, dirpath, processes):
        self.folder, self.dirpath, self.processes = folder, dirpath, processes

    def tell(self, word, rank, content=""):
        (self.folder / "told").write_text(content)
        (self.folder / "told").rename(self.folder / f"{word}-{rank}")

    def release(self):
        (self.folder / "pipe").write_bytes(b"")

    def log(self, rank=0):
        return (self.folder / f"log-{rank}").read_text()

    def signal(self, number, *ranks):
        for rank in ranks:
            os.killpg(self.processes[rank].pid, number)

    def until(self, condition):
        """Returns the first status that meets it."""

        def look():
            time.sleep(0.1)
            with suppress(InputError):
                status = job_files.find_jobs(self.dirpath)[0][1]
                return condition(status) and status

        try:
            return until(look)
        except AssertionError:
            raise AssertionError(self.log(0) + self.log(1)) from None

    def trains_on(self):
        step = self.until(lambda status: status.state == "running" and len(status.ranks) == 2).step
        return self.until(lambda status: min(each.step for each in status.ranks) > step + 10)

    def command(self, name, *flags):
        arguments = [sys.executable, "-m", "lt_modprof", name, self.dirpath, *flags]
        ran = subprocess.run(arguments, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
        return json.loads(ran.stdout) if "json" in flags else " ".join(ran.stdout.split())


@contextmanager
def steered_job(folder, dirpath=None):
    os.mkfifo(folder / "pipe")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "WORLD_SIZE": 2,
        "LT_MODPROF_STALL_S": STALL_S,
    }
    dirpath, processes = dirpath or str(folder / "modprof"), []
    try:
        for rank in range(2):
            own = {
                name: str(value) for name, value in (settings | {"RANK": rank, "LOCAL_RANK": rank}).items()
            }
            with open(folder / f"log-{rank}", "w") as log:
                # The machine's load would open windows, in which a rank may stand still for minutes.
                flags = ["--dirpath", dirpath, "--no-profile-slowdowns"]
                command = [*RUN, *flags, "--", sys.executable, JOBS / "steered_job.py"]
                options = {"stdout": log, "stderr": log, "start_new_session": True}
                processes.append(subprocess.Popen(command, cwd=folder, env=os.environ | own, **options))
        job = SteeredJob(folder, dirpath, processes)
        job.until(lambda status: status.window and len(status.ranks) == 2)
        yield job
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def check_capture(job, device):
    captured = job.command("capture", "--ranks", "all", "--record-shapes", "--format", "json")
    assert (captured["device"], [row["rank"] for row in captured["ranks"]]) == (device, [0, 1])
    assert any(row.get("shapes") for row in captured["operators"])
    (mixer,) = (row for row in captured["modules"] if row["name"] == "mixer")
    return mixer[device]["self_forward_ms"]


def check_hang(job, rank):
    earlier = job.log().count("no progress for")
    job.tell("hang", rank)
    job.until(lambda status: status.state == "stalled" and all(each.stack for each in status.ranks))
    ranks = job.command("status", "--format", "json")["ranks"]
    stuck, waiting = ranks[rank], ranks[1 - rank]
    assert [(each["state"], each["in_collective"]) for each in (stuck, waiting)] == [
        ("stalled", False),
        ("stalled", True),
    ]
    assert (stuck["phase"], stuck["module"]) == ("forward", "mixer")
    assert any("steered_job.py" in line and "in forward" in line for line in stuck["stack"])
    job.release()
    assert job.trains_on().stalls[-1].is_over
    words = f"is at step {stuck['step']} (forward of mixer). Rank {1 - rank} waits for it in a collective."
    assert words in job.log() and job.log().count("no progress for") == earlier + 1
    assert job.log().count("training goes on, after") == earlier + 1
