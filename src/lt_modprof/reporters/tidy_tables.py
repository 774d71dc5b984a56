"""Tidy tables of modules, operators and steps, for CSV and pandas."""

import csv
import io
from collections.abc import Iterator
from typing import Literal

from msgspec.structs import asdict

from lt_modprof.errors import InputError
from lt_modprof.profiles.folding import MEMORY_FIELDS
from lt_modprof.profiles.labels import label
from lt_modprof.profiles.schema import ProfileData, Times
from lt_modprof.reporters.sections.values import printable

TidyTable = Literal["modules", "operators", "steps"]
Record = dict[str, object]

_MODULE_FACTS = ("name", "type", "parent", "group", "calls", "parameters", "compiled")
_MODULE_EXTRAS = (
    "gpu_idle_ms",
    "allocated_bytes",
    "held_bytes",
    "flops",
    "slowest_rank",
    "slowest_rank_ms",
    "fused_ms",
    "flops_ms",
    "moved_bytes",
    "dtype",
    "bound",
    "share_of_peak",
    *MEMORY_FIELDS,
    "estimated_ms",
    "preparation_ms",
    "rank_share",
)
_TIME_COLUMNS = [(device, name) for device in ("cpu", "cuda") for name in Times.__struct_fields__]
_OPERATOR_FACTS = (
    "module",
    "phase",
    "name",
    "forward_op",
    "shapes",
    "source",
    "calls",
    "cpu_ms",
    "cuda_ms",
    "flops",
    "fuses",
)
_FORMULA_STARTS = ("=", "+", "-", "@")


def records(profile: ProfileData, table: TidyTable) -> tuple[list[str], list[Record]]:
    """The column names, and the rows."""
    if table == "modules":
        times = [f"{device}_{name}" for device, name in _TIME_COLUMNS]
        return [*_MODULE_FACTS, *times, *_MODULE_EXTRAS], list(_modules(profile))
    if table == "operators":
        return list(_OPERATOR_FACTS), [
            asdict(row) | {"fuses": ", ".join(map(label, row.fuses)) or None} for row in profile.operators
        ]
    if table == "steps":
        steps = list(_steps(profile))
        return list(steps[0]), steps
    raise InputError(f"table must be 'modules', 'operators' or 'steps', not {table!r}")


def _steps(profile: ProfileData) -> Iterator[Record]:
    for index, row in enumerate(profile.step_rows):
        phases = asdict(row.phases)
        if row.data_wait_ms is None and not row.phases.data_ms:  # loading was not seen
            phases["data_ms"] = None
        facts = {
            "step": index,
            "weight": row.weight,
            "wall_ms": row.wall_ms,
            "data_wait_ms": row.data_wait_ms,
        }
        yield {**facts, **{f"{profile.device}_{name}": value for name, value in phases.items()}}


def _modules(profile: ProfileData) -> Iterator[Record]:
    for row in profile.modules:
        times = {
            f"{device}_{name}": getattr(getattr(row, device), name, None) for device, name in _TIME_COLUMNS
        }
        yield asdict(row) | times | {"bound": row.bound, "share_of_peak": row.share_of_peak}


def to_csv(profile: ProfileData) -> str:
    """The modules, or the operators of a trace that has none."""
    columns, rows = records(profile, "modules" if profile.modules else "operators")
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_as_text(row[column]) for column in columns] for row in rows)
    return text.getvalue()


def _as_text(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    if not isinstance(cell, str):
        return cell
    text = "\n".join(map(printable, cell.split("\n")))  # a line break is safe inside quotes
    return f"'{text}" if cell.lstrip().startswith(_FORMULA_STARTS) else text
