"""A job's status in Prometheus's text format, as node_exporter's textfile collector reads it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from lt_modprof.profiles.job_facts import JobState
from lt_modprof.profiles.job_status import JobStatus
from lt_modprof.profiles.labels import label

_Series = tuple[Mapping[str, object], float | None]
# By a rank's field: the metric's name, the factor to its unit, and its help.
_OF_RANKS = {
    "step": ("step", 1, "Batches finished."),
    "step_ms": ("step_seconds", 1e-3, "Of the last steps."),
    "data_wait_ms": ("data_wait_seconds", 1e-3, "In each of the last steps."),
    "since_step_s": ("since_step_seconds", 1, "Since the last step ended."),
    "samples_per_s": ("samples_per_second", 1, "Throughput."),
    "tokens_per_s": ("tokens_per_second", 1, "Throughput."),
    "gpu_peak_bytes": ("gpu_peak_bytes", 1, "The allocator's peak in the run so far."),
    "host_bytes": ("host_bytes", 1, "Resident memory."),
}


def prometheus_text(status: JobStatus) -> str:
    """What is unknown has no series."""
    registry = CollectorRegistry()
    for name, text, series in _metrics(status):
        gauge = None
        for own, value in series:
            labels = {"run": status.run_id, **own}
            if value is not None:
                gauge = gauge or Gauge(f"modprof_{name}", text, list(labels), registry=registry)
                gauge.labels(**labels).set(value)
    return generate_latest(registry).decode()


def _metrics(status: JobStatus) -> Iterator[tuple[str, str, Iterable[_Series]]]:
    states, ranks = get_args(JobState), status.ranks
    yield "state", "1 for the job's state.", [({"state": each}, each == status.state) for each in states]
    yield "updated_timestamp_seconds", "When the job last wrote its status.", [({}, status.updated_at)]
    yield "last_step", "At which the job is to end.", [({}, status.last_step)]
    earlier_s = status.earlier_step_ms and status.earlier_step_ms / 1e3
    yield "earlier_step_seconds", "Before the main change, or else at the start.", [({}, earlier_s)]
    changes: list[_Series] = [({}, each.step) for each in status.changes[-1:]]
    yield "last_change_step", "Since which steps have taken another time.", changes
    yield "last_alert_step", "Of the newest alert.", [({}, each.step) for each in status.alerts[-1:]]
    by_state = [
        ({"rank": each.rank, "state": state}, each.state == state) for each in ranks for state in states
    ]
    yield "rank_state", "1 for the rank's state.", by_state
    for field, (name, factor, text) in _OF_RANKS.items():
        values = [(each.rank, getattr(each, field)) for each in ranks]
        yield f"rank_{name}", text, [({"rank": rank}, value and value * factor) for rank, value in values]
    if late := status.straggler:
        who = {"rank": "rotating" if late.rank is None else late.rank, "cause": late.cause}
        yield "straggler_cost_seconds", "What the job loses in each step.", [(who, late.cost_ms / 1e3)]
    if window := status.window:
        yield "window_timestamp_seconds", "When the newest window ended.", [({}, window.ended_at)]
        modules = [
            ({"module": label(row.name), "device": window.device}, row.self_ms / 1e3)
            for row in window.modules
        ]
        yield "module_self_seconds", "In each step of the newest window.", modules
