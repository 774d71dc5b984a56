"""What the worker process does with a raw trace. The trainer does not import this, and so starts sooner."""

import os
import shutil
from contextlib import ExitStack

import msgspec

from lt_modprof.analysis.summary import summarise
from lt_modprof.collector import without_gc
from lt_modprof.export.open_trace import OpenTrace
from lt_modprof.trace.content import TraceSource


class TraceJobs:
    """Holds one trace between the two jobs, which share its attribution."""

    def __init__(self) -> None:
        self._trace: OpenTrace | None = None
        self._open_file = ExitStack()

    def analyse(self, raw_trace: str) -> bytes:
        """Returns the profile as JSON. It removes the trace's folder at once, so that no kill leaves it.

        The open file stays readable. Windows removes no open file, so there that is left to the trainer.
        """
        self.finish_trace(None)
        with ExitStack() as open_file:
            file = open_file.enter_context(open(raw_trace, "rb"))
            shutil.rmtree(os.path.dirname(raw_trace), ignore_errors=True)
            with without_gc():
                trace = OpenTrace(TraceSource(file))
            profile = msgspec.json.encode(summarise(trace.attribution))
            self._trace, self._open_file = trace, open_file.pop_all()
        return profile

    def finish_trace(self, target: str | None) -> bytes:
        trace, self._trace = self._trace, None
        with self._open_file:
            if trace is not None and target is not None:
                with open(target, "wb") as file:
                    trace.write_for_tensorboard(file)
        return b""
