"""The sentences beside the step's table or bar. Each is empty where it has nothing to say."""

from collections.abc import Sequence

from lt_modprof.analysis.findings.batch_preparation import preparing_modules
from lt_modprof.analysis.step.account import data_wait_ms, step_name
from lt_modprof.analysis.step.profiler_slowdown import slowdown_by_profiler
from lt_modprof.profiles.labels import figure
from lt_modprof.profiles.schema import CallbackRow, Device, HostPause, ProfileData, Totals
from lt_modprof.reporters.sections.flop_rates import step_rate
from lt_modprof.reporters.sections.lost_time import idle_sentence
from lt_modprof.reporters.sections.memory_use import run_peak
from lt_modprof.reporters.sections.values import clipped, ms

_PARTS = {"data_wait": "data wait", "copy": "batch copy", "host": "host wait"}
_MIN_PART_SHARE = 0.01
_MIN_HIDDEN_SHARE = 0.001
_MIN_PAUSE_SHARE = 0.05
_NAME_LENGTH = 24


def remarks_on_table(profile: ProfileData, callbacks: Sequence[CallbackRow]) -> list[str]:
    """`callbacks` are those that have lines in the table."""
    return [
        _host_time_of(callbacks) if profile.device == "cuda" else "",
        _account_sentence(profile),
        clock_summary(profile),
        _unseen_loading(profile),
        run_peak(profile),
        idle_sentence(profile),
        _not_counted(profile.totals),
        _communication(profile.totals),
    ]


def remarks_on_bar(profile: ProfileData, device: Device) -> list[str]:
    """The bar shows the profiled step's parts, so these add only what it lacks."""
    remarks = []
    if profile.clock:
        remarks += [clock_summary(profile), _account_sentence(profile)]
    remarks.append(_unseen_loading(profile))
    if device == profile.device:
        remarks.append(preparing_modules(profile))
    if device == "cuda":
        remarks += [_hidden_communication(profile.totals), _not_counted(profile.totals)]
    return remarks


def clock_summary(profile: ProfileData) -> str:
    totals, clock = profile.totals, profile.clock
    sentences = [f"Profiled step: {_with_data_wait(totals.wall_ms, totals.lost_to_fetches_ms)}."]
    if clock and clock.wall_ms:
        unprofiled = _with_data_wait(clock.wall_ms, data_wait_ms(profile))
        sentences.append(f"Median of {clock.steps} unprofiled: {unprofiled}.")
        if ratio := slowdown_by_profiler(profile):
            sentences.append(f"So a step took {ratio:.2f} times as long under the profiler.")
    sentences += [_throughput(profile), step_rate(profile)]
    return " ".join(filter(None, sentences))


def _with_data_wait(wall_ms: float, wait_ms: float | None) -> str:
    if wait_ms is None:
        return f"{wall_ms:,.2f} ms"
    return f"{wall_ms:,.2f} ms (data wait {wait_ms:,.2f})"


def _unseen_loading(profile: ProfileData) -> str:
    if profile.data_wait_ms is not None:
        return ""
    totals = profile.totals
    hint = "" if profile.run.framework else " (p.batches(...) times any loader)"
    sentence = f"Loading is not seen{hint}."
    if totals.before_forward is None:
        return sentence
    pauses = [_pause(profile, totals.before_forward, "before forward")]
    if totals.before_backward and totals.before_backward.ms >= _MIN_PAUSE_SHARE * totals.wall_ms:
        pauses.append(_pause(profile, totals.before_backward, "before backward"))
    return f"{sentence} The host takes {' and '.join(pauses)}."


def _pause(profile: ProfileData, pause: HostPause, place: str) -> str:
    text = f"{figure(pause.ms)} ms {place}"
    if pause.gpu_idle_ms is None or profile.idle_is_in_doubt or not pause.ms:
        return text
    return f"{text} (GPU idle {figure(pause.gpu_idle_ms)})"


def _throughput(profile: ProfileData) -> str:
    rates = []
    for unit, rate in profile.throughput.items():
        decimals = 0 if rate >= 100 else 1
        rates.append(f"{rate:,.{decimals}f} {unit}/s")
    if not rates:
        return ""
    whose = " per rank" if profile.run.world_size > 1 else ""
    return f"Throughput{whose}: {', '.join(rates)}."


def _account_sentence(profile: ProfileData) -> str:
    """Empty if the step is all one part."""
    if profile.account is None:
        return ""
    parts = sorted(profile.account.main_parts.items(), key=lambda item: -item[1])
    least_ms = _MIN_PART_SHARE * profile.wall_ms
    shown = [f"{_PARTS.get(name, name)} {figure(ms)}" for name, ms in parts if ms and ms >= least_ms]
    if len(shown) < 2:
        return ""
    rest_ms = sum(ms for _, ms in parts[len(shown) :])
    if rest_ms >= least_ms / 10:
        shown.append(f"the rest {figure(rest_ms, 2)}")
    return f"{step_name(profile).capitalize()} takes {figure(profile.wall_ms)} ms: {', '.join(shown)}."


def _host_time_of(callbacks: Sequence[CallbackRow]) -> str:
    """In a table of GPU times, a callback that only computes on the host shows nothing."""
    named = ", ".join(f"{clipped(row.name, _NAME_LENGTH)} {row.cpu_ms:,.2f} ms" for row in callbacks)
    return f"On the CPU: {named}." if callbacks else ""


def _not_counted(totals: Totals) -> str:
    if not totals.no_launch_cuda_ms:
        return ""
    return f"Not counted: {ms(totals.no_launch_cuda_ms)} ms a step with no launch in the trace."


def _communication(totals: Totals) -> str:
    if not totals.communication_ms:
        return ""
    return (
        f"Communication: {totals.communication_ms:,.2f} ms a profiled step, of which "
        f"{totals.exposed_communication_ms:,.2f} ms is not hidden behind compute."
    )


def _hidden_communication(totals: Totals) -> str:
    hidden_ms = totals.communication_ms - totals.exposed_communication_ms
    if hidden_ms <= _MIN_HIDDEN_SHARE * totals.wall_ms:
        return ""
    return f"Another {hidden_ms:,.2f} ms of communication is hidden behind compute."
