"""The few ways into a running callback, for tests that must wait for its worker or break one of its parts."""


def session_of(callback):
    return callback._call.session


def recorder_of(callback, stage="train"):
    return session_of(callback)._recorders[stage]


def pending_windows(callback):
    return recorder_of(callback).parts.delivery._ended.pending


def worker_process(callback):
    return session_of(callback)._analyser.process
