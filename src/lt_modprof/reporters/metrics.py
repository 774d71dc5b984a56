"""A profile as metric keys and values (docs/metrics.md)."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from lt_modprof.analysis.step.account import account_parts
from lt_modprof.analysis.step.step_quantities import step_quantities
from lt_modprof.profiles.folding import fold, select, top
from lt_modprof.profiles.schema import ROOT, ProfileData, Stage, is_sure

REGRESSION_KEY = "modprof/max_regression_pct"
BUDGET_PREFIX = "modprof/epoch/"
_OTHER_STAGES: tuple[Stage, ...] = ("validate", "test", "predict")
_ROOT_KEY = "_root"
_MAX_KEY = 100
# MLflow also refuses names that read as a path going up or nowhere.
_PLAIN = re.compile(r"[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*")


def modules_to_log(profile: ProfileData, top_k: int) -> list[str]:
    """The costliest folded modules, and those that would be if each compiled region were one row."""
    outer, inside = [], set()
    for row in fold(profile.modules):
        if row.parent not in inside:
            outer.append(row)
        if row.parent in inside or row.region_forward_ms is not None:
            inside.add(row.name)
    outer.sort(key=lambda row: (-sum(row.as_one_row_ms), row.name))
    rows = [*top(profile.modules, top_k), *(row for row in outer[:top_k] if sum(row.as_one_row_ms) > 0)]
    return list(dict.fromkeys(row.name for row in rows))


def key_in(stage: Stage, training_key: str) -> str:
    return training_key if stage == "train" else training_key.replace("modprof/", f"modprof/{stage}/", 1)


def stage_of(key: str) -> Stage:
    return next((stage for stage in _OTHER_STAGES if key.startswith(f"modprof/{stage}/")), "train")


def metrics(profile: ProfileData, modules: Sequence[str], watch: Sequence[str] = ()) -> dict[str, float]:
    """`modules` are folded names. One that did not run in this window took no time."""
    values = _under_training_keys(profile, modules, watch)
    return {key_in(profile.run.stage, key): value for key, value in values.items()}


def _under_training_keys(
    profile: ProfileData, modules: Sequence[str], watch: Sequence[str]
) -> dict[str, float]:
    rows = {row.name: row for row in fold(profile.modules)}
    keys = key_names({*rows, *modules, *(row.name for row in profile.modules)}, profile.run.stage)
    device = profile.device
    values = {f"modprof/step/{name}_ms": value for name, value in step_quantities(profile).items()}
    if profile.clock:  # so that these curves are always of unprofiled steps
        values |= {f"modprof/account/{name}_ms": ms for name, ms in account_parts(profile).items()}
    values |= {f"modprof/step/{unit}_per_s": rate for unit, rate in profile.throughput.items()}
    if profile.flops_per_second:
        values["modprof/step/tflops"] = profile.flops_per_second / 1e12
    if profile.mfu:
        values["modprof/step/mfu"] = profile.mfu
    if profile.gpu_peak_bytes:
        values["modprof/step/peak_memory_mib"] = profile.gpu_peak_bytes / 2**20
    if profile.overhead_ms is not None:
        values["modprof/overhead_ms"] = profile.overhead_ms
    if profile.is_cut_off:
        return values

    def add(key: str, ms: float, doubt_ms: float) -> None:
        if is_sure(ms, doubt_ms):
            values[key] = ms

    for name in modules:
        forward, backward = rows[name].as_one_row_ms if name in rows else (0.0, 0.0)
        forward_doubt, backward_doubt = rows[name].as_one_row_doubt_ms if name in rows else (0.0, 0.0)
        add(f"modprof/{device}_ms/{keys[name]}", forward + backward, forward_doubt + backward_doubt)
        add(f"modprof/forward_{device}_ms/{keys[name]}", forward, forward_doubt)
        add(f"modprof/backward_{device}_ms/{keys[name]}", backward, backward_doubt)
    for pattern in watch:
        for row in select(profile.modules, pattern):
            doubt_ms = row.doubt.total_ms if row.doubt else 0.0
            add(f"modprof/total_{device}_ms/{keys[row.name]}", row.times.total_ms, doubt_ms)
    if profile.totals.host_syncs is not None:
        values["modprof/step/host_syncs"] = profile.totals.host_syncs
    return values


def key_names(names: Iterable[str], stage: Stage = "train") -> dict[str, str]:
    """Names that every tracker keeps whole and apart. One that has to change gets a hash of the original."""
    names, longest = set(names), _MAX_KEY - len(key_in(stage, "modprof/backward_cuda_ms/"))
    spellings = Counter((name or _ROOT_KEY).lower() for name in names | {ROOT})  # W&B ignores case

    def key(name: str) -> str:
        if name == ROOT:
            return _ROOT_KEY
        if _PLAIN.fullmatch(name) and len(name) <= longest and spellings[name.lower()] == 1:
            return name
        digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
        readable = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[-(longest - 9) :].strip(".")
        return f"{readable}-{digest}"

    return {name: key(name) for name in names}
