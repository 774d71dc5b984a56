"""Stopwatches around the parts of a window, for `window_cost.py --breakdown`."""

import threading
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from lt_modprof import ModuleProfiler
from lt_modprof.capture.profiler_run import ProfilerRun
from lt_modprof.recording.pipeline.exporter import Exporter
from lt_modprof.recording.pipeline.results import Results
from lt_modprof.recording.publisher import Publisher
from lt_modprof.recording.recorder import Recorder

TORCH = torch.profiler.profile
# Of the training thread. A phase inside another counts only for itself.
PHASES = {
    "Setting up the run": [(ModuleProfiler, "setup"), (ModuleProfiler, "on_train_start")],
    "Planning, and walking the model": [(Recorder, "_plan_next_window"), (Recorder, "_begin_step")],
    "Starting threads": [(Results, "prepare"), (Results, "submit")],
    "torch: prepare and start": [(TORCH, "prepare_trace"), (TORCH, "start_trace")],
    "torch: stop": [(TORCH, "stop_trace")],
    "torch: export": [(TORCH, "export_chrome_trace")],
    "Describing the window": [(Exporter, "export"), (ProfilerRun, "close")],
    "Freeing torch's events": [(Recorder, "_end_window")],
    "Waiting for the analysis": [(Results, "wait_for")],
    "Findings and metrics": [(Publisher, "settle"), (Publisher, "close")],
    "Waiting for files and the worker's end": [(Results, "finish_analyses"), (Results, "finish_files")],
    "Printing the summary": [(ModuleProfiler, "_conclude")],
}


@contextmanager
def timed_phases():
    """Yields a list that fills with (phase, its end, its seconds)."""
    calls, inner, thread = [], [0.0], threading.get_ident()

    def timed(phase, method):
        def call(*args, **kwargs):
            if threading.get_ident() != thread:
                return method(*args, **kwargs)
            inner.append(0.0)
            began = time.perf_counter()
            try:
                return method(*args, **kwargs)
            finally:
                now = time.perf_counter()
                calls.append((phase, now, now - began - inner.pop()))
                inner[-1] += now - began

        return call

    with ExitStack() as patches:
        for phase, methods in PHASES.items():
            for owner, name in methods:
                patches.enter_context(mock.patch.object(owner, name, timed(phase, getattr(owner, name))))
        yield calls
