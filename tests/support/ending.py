"""A run that tests end from outside: ending.py FOLDER SCENARIO. It prints READY when the moment has come."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import lightning
import torch
from processes import until
from torch import nn
from training import WIDTH, At, Model, blocks, fit, loader

from lt_modprof import profile
from lt_modprof.recording.pipeline import worker
from lt_modprof.storage import filesystem

ready = threading.Event()


def stall_in_mid_copy():
    write_whole = filesystem.write_whole

    @contextmanager
    def stalling(path, partial):
        with write_whole(path, partial) as file:
            file.write(b"half")
            file.flush()
            ready.set()
            time.sleep(600)
            yield file

    filesystem.write_whole = stalling


def stall_in_analysis():
    code = "import time, lt_modprof.recording.pipeline.trace_jobs as w; "
    code += "w.OpenTrace = lambda _: time.sleep(600)"
    worker._PROGRAM = worker._PROGRAM.replace("from lt_", f"{code}; from lt_")
    ask = worker.Worker._ask

    def asking(self, job, path):
        threading.Thread(target=lambda: until(lambda: not Path(path).exists()) and ready.set()).start()
        return ask(self, job, path)

    worker.Worker._ask = asking


def stall_in_export():
    def export(self, path):
        Path(path).write_text("half")
        time.sleep(3)  # the worker is up by now
        ready.set()
        time.sleep(600)

    torch.profiler.profile.export_chrome_trace = export


class Stopwatch(lightning.Callback):
    """Comes after ours, as a checkpoint callback does."""

    def on_train_start(self, trainer, model):
        handler = signal.getsignal(signal.SIGTERM)

        def note(*args):
            self.signalled = time.monotonic()
            handler(*args)

        self.signalled = None
        signal.signal(signal.SIGTERM, note)

    def on_exception(self, *_):
        if self.signalled:
            print(f"held up for {time.monotonic() - self.signalled}", flush=True)


def with_the_callback(folder):
    """The first window ends with its epoch, so we are waiting for it when the signal comes."""
    fit(folder, data=loader(8), callbacks=[Stopwatch()], trainer={"max_epochs": -1}, every_n_epochs=10**6)


def with_profile(folder):
    model = blocks()
    with profile(model, folder) as session:
        while True:
            model(torch.ones(WIDTH))
            session.step()
            time.sleep(0.01)


def with_a_forked_child_that_exits(folder):
    source = '#include <fstream>\nstd::ofstream f;\nextern "C" void log_to(char* p) { f.open(p); f << 7; }'
    library, log = folder / "log.so", folder / "log.txt"
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", library], input=source, text=True, check=True
    )
    log_to = ctypes.CDLL(library).log_to  # only a native exit handler flushes what it writes

    def fork(*_):
        if (child := os.fork()) == 0:
            log_to(bytes(log))
            sys.exit(7)  # through Lightning's `on_exception`, in the child
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert log.read_text() == "7"

    forks = [type(f"At{batch}", (At,), {})(fork, batch) for batch in (4, 6, 8)]
    print("steps", fit(folder, callbacks=forks)[0].last_profile.steps)


def with_little_memory(folder):
    class Unrolled(nn.RNNCell):
        def forward(self, x):
            state = x
            for _ in range(3000):
                state = super().forward(x, state)
            return state

    def cap(*_):
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (400 << 20), resource.RLIM_INFINITY))

    print("steps", fit(folder, Model(Unrolled(WIDTH, WIDTH)), callbacks=[At(cap, 1)])[1].global_step)


if __name__ == "__main__":
    folder, run, *stalls = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    for stall in stalls:
        globals()[stall]()
        threading.Thread(target=lambda: (ready.wait(), print("READY", flush=True)), daemon=True).start()
    globals()[run](Path(folder))
