"""What looks at training from the side leaves it as it is."""

import _thread
import gc
import signal
import threading
import weakref

import pytest
import torch
from torch import nn

from lt_modprof.capture.patches import Patches
from lt_modprof.capture.stage_capture import StageCapture
from lt_modprof.capture.target import Target
from lt_modprof.capture.waits.collection_timer import CollectionTimer
from lt_modprof.collector import without_gc
from lt_modprof.options import Options
from lt_modprof.recording.live import thread_stack


def test_ctrl_c_during_a_timed_collection_is_not_lost():
    class Garbage:
        __del__ = staticmethod(_thread.interrupt_main)  # no Python code, so the signal stays pending

    gc.collect()  # earlier tests' garbage may have finalizers in Python, which would swallow it too
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    others, gc.callbacks[:] = list(gc.callbacks), []  # those of other libraries would swallow it
    try:
        with without_gc(), Patches() as patches:
            CollectionTimer().install(patches)
            with pytest.raises(KeyboardInterrupt):
                garbage = Garbage()
                garbage.itself = garbage
                del garbage
                gc.collect()
    finally:
        gc.callbacks[:] = others
        signal.signal(signal.SIGINT, earlier)


def test_collections_are_timed_and_nothing_between_them(monkeypatch):
    times = iter([0.0, 10.0, 11.0, 20.0, 22.0])
    monkeypatch.setattr("lt_modprof.capture.waits.collection_timer.perf_counter", times.__next__)
    timer = CollectionTimer()
    with without_gc(), Patches() as patches:
        timer.install(patches)
        gc.collect(0)
        gc.collect(0)
    gc.collect(0)
    assert timer.total_s == 3.0


def test_finding_the_module_keeps_no_activation_alive():
    found = []

    def look():
        found.append(capture.locate(thread_stack.frames_of(training)))

    class Layer(nn.Module):
        def forward(self):
            activation = torch.ones(1)
            reference = weakref.ref(activation)
            thread = threading.Thread(target=look)
            thread.start()
            thread.join()
            del activation
            return reference()

    model, training = nn.ModuleDict({"layer": Layer()}), threading.get_ident()
    capture = StageCapture(lambda: Target(model), lambda: True, Options.checked({}))
    try:
        assert model["layer"]() is None
    finally:
        capture.close()
    assert found == [("forward", "layer")]
