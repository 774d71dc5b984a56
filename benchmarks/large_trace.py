"""Peak memory for a very large trace, made by repeating real steps. Each reader is a whole process."""

import argparse
import os
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec
from common import TRACES, peak_bytes, show
from report_speed import LARGEST, measure

from lt_modprof.errors import InputError
from lt_modprof.export.open_trace import OpenTrace
from lt_modprof.recording.pipeline.worker import Worker
from lt_modprof.trace.content import TraceSource

# What must differ from one repetition to the next. Of a time, only the whole microseconds.
NUMBERS = re.compile(
    rb'("(?:ts|id|External id|correlation|Sequence number|Python id)": ?|ProfilerStep#)([1-9]\d*)'
)


def record(folder):
    """Three steps at the default settings, as torch writes them."""
    import torch

    from lt_modprof import profile

    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 12)
    optimizer = torch.optim.AdamW(model.parameters())
    with profile(model, folder, wait=1, warmup=1, active=3) as session:
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.ones(2, 4, 32)).sum().backward()
            optimizer.step()
            session.step()
    (finished,) = Path(folder).glob("*/*.pt.trace.json.gz")
    with open(plain := Path(folder, "plain.json.gz"), "wb") as file:
        OpenTrace.read(str(finished)).write_plain(file)
    return plain


def repeat(source, target, size):
    """Keeps the source's layout. Returns the repetitions, and the events of one by category."""
    header = msgspec.json.decode(TraceSource(str(source)).read(), type=dict[str, msgspec.Raw])
    events = bytes(header.pop("traceEvents"))
    times = max(round(size / len(events)), 1)
    if "modprof" in header:
        ours = msgspec.json.decode(header["modprof"])
        weights = [weight / times for weight in ours["step_weights"]] * times
        header["modprof"] = ours | {"step_weights": weights, "step_facts": ours["step_facts"] * times}
    numbers = [(key.rstrip(b": "), int(value)) for key, value in NUMBERS.findall(events)]
    stamps = [value for key, value in numbers if key == b'"ts"']
    period = max(stamps) - min(stamps) + 1
    # Ids share one shift, since a flow's id is its launch's correlation.
    id_shift = max(value for key, value in numbers if key != b'"ts"')
    shifts = [period if key == b'"ts"' else id_shift for key, _ in numbers]
    template = NUMBERS.sub(rb"\1%d", events[1:-1].replace(b"%", b"%%"))
    with open(target, "wb") as file:
        file.write(msgspec.json.encode(header)[:-1] + b', "traceEvents": [')
        for index in range(times):
            shifted = (value + index * shift for (_, value), shift in zip(numbers, shifts, strict=True))
            file.write((b"," if index else b"") + template % tuple(shifted))
        file.write(b"]}")
    return times, Counter(event.get("cat", "other") for event in msgspec.json.decode(events))


def report(path):
    """Seconds, the bytes held when idle, and the peak."""
    limit = str(os.path.getsize(path))
    seconds, mib = measure([sys.executable, "-m", "lt_modprof", "report", path, "--max-size", limit])
    return seconds, 0, mib * 2**20


def work(path):
    """The same of a real worker process, which analyses a window and writes it for TensorBoard."""
    raw_trace = os.path.join(tempfile.mkdtemp(dir=os.path.dirname(path)), "trace.json")
    os.link(path, raw_trace)  # the worker removes its folder
    worker = Worker()
    empty = os.path.join(tempfile.mkdtemp(dir=os.path.dirname(path)), "empty.json")
    open(empty, "wb").close()
    with suppress(InputError):  # so that it has imported all that it needs
        worker.analyse(empty)
    idle, began = peak_bytes(worker.process.pid), time.perf_counter()
    worker.analyse(raw_trace)
    worker.finish_trace(os.devnull)
    figures = time.perf_counter() - began, idle, peak_bytes(worker.process.pid)
    worker.close()
    return figures


def apart(function, *arguments):
    """In a process of its own, since a child's peak memory starts at its parent's."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    size = int(parser.parse_args().gigabytes * 1e9)
    made_of, rows = [], []
    with tempfile.TemporaryDirectory() as scratch:
        sources = {"Our window of a 12-layer transformer on the CPU": apart(record, scratch)}
        if (TRACES / LARGEST).exists():
            sources["A recorded V100 trace with memory events"] = TRACES / LARGEST
        else:
            print(f"\nlarge_trace: without a GPU trace, since {TRACES / LARGEST} is missing")
        path = os.path.join(scratch, "large.json")
        readers = {"lt-modprof report": report, "The worker": work}
        for title, source in sources.items():
            times, counts = apart(repeat, source, path, size)
            written, events = os.path.getsize(path), counts.total()
            shares = ", ".join(f"{count / events:.0%} {name}" for name, count in counts.most_common(5))
            made_of.append([title, f"{times:,}", f"{written / 1e6:,.0f} MB", f"{times * events:,}", shares])
            for name, reader in readers.items():
                seconds, idle, peak = apart(reader, path)
                sizes = [f"{each / 1e6:,.0f} MB" if each else "" for each in (idle, peak)]
                rows.append([title, name, f"{seconds:.0f} s", *sizes, f"{(peak - idle) / written:.2f}x"])
    show("The large traces", ["Made of", "Repeated", "Size", "Events", "Commonest categories"], made_of)
    show("Reading them, once each", ["Trace", "Reader", "Time", "Idle", "Peak", "Added / size"], rows)


if __name__ == "__main__":
    main()
