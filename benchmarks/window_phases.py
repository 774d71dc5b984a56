"""Stopwatches around the parts of a window, for `window_cost.py --breakdown`."""

import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from lt_modprof import ModuleProfiler
from lt_modprof.capture.profiler_run import ProfilerRun
from lt_modprof.capture.stage_capture import StageCapture
from lt_modprof.recording.delivery import Delivery
from lt_modprof.recording.pipeline.window_pipeline import Pipeline
from lt_modprof.recording.pipeline.worker import Worker
from lt_modprof.recording.recorder import Recorder
from lt_modprof.recording.window_runner import WindowRunner

TORCH = torch.profiler.profile
# Of the training thread. A phase inside another counts only for itself.
PHASES = {
    "Setting up the run": [(ModuleProfiler, "setup"), (ModuleProfiler, "on_train_start")],
    "Planning, and walking the model": [(Recorder, "_open_requested_window"), (WindowRunner, "begin_step")],
    "Starting threads and the worker": [
        (Pipeline, "prepare"),
        (Pipeline, "start_worker"),
        (Pipeline, "submit"),
    ],
    "torch: prepare and start": [(TORCH, "prepare_trace"), (TORCH, "start_trace")],
    "torch: stop": [(TORCH, "stop_trace")],
    "torch: export": [(TORCH, "export_chrome_trace")],
    "Describing the window": [(StageCapture, "export"), (ProfilerRun, "close")],
    "Freeing torch's events": [(Recorder, "end_window")],
    "Waiting for the analysis": [(Pipeline, "wait_for")],
    "Findings and metrics": [(Delivery, "settle"), (Delivery, "_log_draft"), (Delivery, "close")],
    "Waiting for files and the worker's end": [
        (Pipeline, "finish_analyses"),
        (Pipeline, "finish_files"),
        (Worker, "close"),
    ],
    "Printing the summary": [(ModuleProfiler, "_conclude")],
}


@contextmanager
def timed_phases():
    """Yields each phase's seconds, which grow."""
    seconds, inner, thread = Counter(), [0.0], threading.get_ident()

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
                seconds[phase] += now - began - inner.pop()
                inner[-1] += now - began

        return call

    with ExitStack() as patches:
        for phase, methods in PHASES.items():
            for owner, name in methods:
                patches.enter_context(mock.patch.object(owner, name, timed(phase, getattr(owner, name))))
        yield seconds
