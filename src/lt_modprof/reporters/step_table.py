"""The table of a step: modules, then the other parts, adding up to the total."""

from collections import Counter
from collections.abc import Iterable, Sequence

from lt_modprof.profiles.folding import fold, sum_rows, top
from lt_modprof.profiles.labels import is_numbered, label
from lt_modprof.profiles.schema import CallbackRow, ModuleRow, ProfileData
from lt_modprof.reporters.terminal import RULE, clipped, count, ms, printable, share, table

PREFIX_MARK = "*"  # so that a shortened name is still a glob for `--module`
_MIN_PREFIX_LENGTH = 16
_COMPILED = " [compiled]"
_MIN_PREPARATION_SHARE = 0.01  # less than that stays in the remainder
_COLUMNS = (
    "module",
    "type",
    "calls",
    "preparation",
    "forward",
    "backward",
    "recompute",
    "self",
    "share",
    "fused",
    "estimated",
    "slowest rank",
)
# What a table that is too wide gives up, in order: a column's length beyond a limit, or with 0 all of it.
_NARROWINGS = (("type", 20), ("module", 36), ("type", 0), ("calls", 0), ("module", 28), ("slowest rank", 0))

_Line = dict[str, str]  # by column; empty for a rule


def shared_prefix(names: Iterable[str]) -> str:
    """The long dotted prefix that saves the most if it is shown once. It leaves `layers.N` together."""
    sharing: Counter[str] = Counter()
    for name in names:
        segments = name.split(".")
        for depth in range(1, len(segments)):
            if segments[depth].isdecimal() or segments[depth].partition("-")[0] == "N":
                break
            sharing[".".join(segments[:depth]) + "."] += 1
    long = [prefix for prefix, rows in sharing.items() if rows > 1 and len(prefix) >= _MIN_PREFIX_LENGTH]
    return max(long, key=lambda prefix: (sharing[prefix] - 1) * len(prefix), default="")


def module_table(
    profile: ProfileData, top_k: int, callbacks: Sequence[CallbackRow], prefix: str, width: int | None = None
) -> str:
    """`callbacks` get lines of their own, and any others stay in the remainder."""
    lines = [*_module_lines(profile, top_k, prefix), {}, *_other_lines(profile, callbacks)]
    has_backward = profile.run.stage == "train" or profile.phases.backward_ms > 0
    columns = [name for name in _COLUMNS if any(line.get(name) for line in lines)]
    if not has_backward:
        columns.remove("backward")
    if not any(row.times.self_recompute_ms for row in profile.modules):
        columns.remove("recompute")
    if not any(row.preparation_ms for row in profile.modules):
        columns.remove("preparation")

    def render() -> str:
        cells = [[line.get(name, "") for name in columns] if line else RULE for line in lines]
        return table(columns, cells, text_columns=1 + ("type" in columns))

    def excess() -> int:
        return max(map(len, render().splitlines())) - width if width else 0

    for name, limit in (*_NARROWINGS, ("module", 12)):
        if name not in columns:
            continue
        if (too_much := excess()) <= 0:
            break
        if not limit:
            for line in lines:
                if name == "type" and line.get("calls") and is_numbered(line["module"]):
                    line["module"] += f" ({line['type']})"  # the name alone says nothing
            columns.remove(name)
            continue
        length = max(max(len(line.get(name, "")) for line in lines) - too_much, limit)
        for line in filter(None, lines):
            line[name] = clipped(line.get(name, ""), length)
    return render()


def phase_table(profile: ProfileData, callbacks: Sequence[CallbackRow]) -> str:
    """For a trace with no modules."""
    lines = _other_lines(profile, callbacks)
    return table(
        ["phase", "time", "share"], [[each["module"], each["self"], each["share"]] for each in lines]
    )


def _module_lines(profile: ProfileData, top_k: int, prefix: str) -> list[_Line]:
    shown = top(profile.modules, top_k)
    names = {row.name for row in shown}
    rest = [row for row in fold(profile.modules) if row.name not in names and row.times.self_ms]

    def line(name: str, rows: Sequence[ModuleRow]) -> _Line:
        preparing = sum(row.preparation_ms or 0.0 for row in rows)
        return _line(profile, name, sum(row.times.self_ms for row in rows)) | {
            "share": share(sum(row.mean_rank_ms for row in rows), profile.phases.total_ms),
            "preparation": ms(preparing),
            "forward": ms(round(sum(row.times.self_forward_ms for row in rows) - preparing, 4) or 0.0),
            "backward": ms(sum(row.times.self_backward_ms for row in rows)),
            "recompute": ms(sum(row.times.self_recompute_ms for row in rows)),
            "fused": ms(sum(row.fused_ms or 0.0 for row in rows) or None),
            "estimated": ms(sum(row.estimated_ms or 0.0 for row in rows) or None),
        }

    lines = []
    for row in shown:
        name = (
            PREFIX_MARK + row.name.removeprefix(prefix)
            if prefix and row.name.startswith(prefix)
            else row.name
        )
        kind = printable(row.type) + _COMPILED * row.compiled
        lines.append(line(label(name), [row]) | {"type": kind, "calls": count(row.calls)})
        if profile.ranks:
            known = row.slowest_rank is not None
            lines[-1]["slowest rank"] = (
                f"{ms(row.slowest_rank_ms)} on {row.slowest_rank}" if known else "varies"
            )
    if rest:
        lines.append(line(f"({len(rest)} more)", rest))
    # The total is a mean over all ranks, and a module's time only over those that have it.
    if absent := [sum_rows([row], row.rank_share - 1) for row in profile.modules if row.rank_share < 1]:
        lines.append(line("(not on all ranks)", absent) | {"share": ""})
    return lines


def _other_lines(profile: ProfileData, callbacks: Sequence[CallbackRow]) -> list[_Line]:
    phases, is_training = profile.phases, profile.run.stage == "train"
    graph = profile.totals.graph_cuda_ms or 0.0
    # The modules that prepare a batch have their own lines.
    in_modules = sum((row.preparation_ms or 0.0) * row.rank_share for row in profile.modules)
    moving, preparing = 0.0, 0.0
    if preparation := profile.totals.preparation:
        moving, preparing = preparation.data_ms, preparation.data_ms + preparation.other_ms
    if not in_modules and preparing < _MIN_PREPARATION_SHARE * phases.total_ms:
        preparing = 0.0
    parts = [  # name, time, and whether it is shown even if it has none
        *([] if profile.modules else [("forward", phases.forward_ms, True)]),
        *([] if profile.modules else [("backward", phases.backward_ms, is_training)]),
        ("graph (phase unknown)", graph, False),
        ("optimizer", phases.optimizer_ms, is_training and not profile.run.unmarked_optimizer),
        ("communication", phases.communication_ms, False),
        ("data", max(phases.data_ms - moving, 0.0), True),
    ]
    rest = phases.remainder_ms if profile.modules else phases.other_ms
    rest += moving - preparing - graph - sum(row.ms for row in callbacks)
    recompute = sum(row.times.self_recompute_ms * row.rank_share for row in profile.modules)
    return [
        *(_line(profile, name, value) for name, value, always in parts if value or always),
        *([_line(profile, "preparation", preparing) | {"preparation": ms(preparing)}] if preparing else []),
        *(_line(profile, row.name, row.ms) | {"type": row.kind} for row in callbacks),
        _line(profile, "remainder", max(rest, 0.0))
        | {"forward": ms(phases.unattributed_forward_ms), "backward": ms(phases.unattributed_backward_ms)},
        _line(profile, "total", phases.total_ms)
        | {
            "preparation": ms(preparing + in_modules),
            "forward": ms(max(phases.forward_ms - in_modules, 0.0)),
            "backward": ms(max(phases.backward_ms - recompute, 0.0)),
            "recompute": ms(recompute),
        },
    ]


def _line(profile: ProfileData, name: str, value: float) -> _Line:
    return {"module": printable(name), "self": ms(value), "share": share(value, profile.phases.total_ms)}
