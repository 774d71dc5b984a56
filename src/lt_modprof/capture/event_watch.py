"""Turns recording off in the middle of a step that stores too many events, even if it calls no code of ours.

The switch belongs to the thread that records. So a watching thread has Python call it there, between two
instructions, as it calls a signal's handler. Python does that for the main thread only.
"""

import ctypes
import threading

import torch

from lt_modprof.capture import dynamo, native
from lt_modprof.capture.patch_table import Patch
from lt_modprof.capture.patches import Patches

_MOST_EVENTS_PER_S = 3e6
_SHORTEST_SLEEP_S = 0.005
_is_watching = False  # a request to mute may arrive after its window has closed


def _mute(_: object) -> int:
    if _is_watching:
        torch.autograd._enable_record_function(False)  # type: ignore[attr-defined]
    return 0


_MUTE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_mute)


def mute_after(patches: Patches, events: int) -> None:
    global _is_watching
    if threading.current_thread() is not threading.main_thread():
        return
    last, ended = native.recorded_events() + events, threading.Event()

    def watch() -> None:
        seen = native.recorded_events()
        while not ended.wait(max((last - seen) / _MOST_EVENTS_PER_S, _SHORTEST_SLEEP_S)):
            # Again if need be: autograd puts the switch back when a backward node ends.
            earlier, seen = seen, native.recorded_events()
            if seen > max(last, earlier):
                ctypes.pythonapi.Py_AddPendingCall(_MUTE, None)

    def stop() -> None:
        global _is_watching
        _is_watching = False
        ended.set()
        watcher.join()
        if native.recorded_events() > last:
            torch.autograd._enable_record_function(True)  # type: ignore[attr-defined]

    dynamo.hide_from_dynamo(_mute.__code__)
    watcher = threading.Thread(target=watch, name="lt_modprof", daemon=True)
    watcher.start()
    patches.add(Patch.RECORDING_SWITCH, "_enable_record_function", stop)
    _is_watching = True
