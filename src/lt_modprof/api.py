"""`Profile`, `load` and `diff`: the data of schema.py, with the ways to show it."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import asdict

from lt_modprof.analysis.profile_reader import check_stage, load_path
from lt_modprof.errors import errors_without_secrets, warn
from lt_modprof.options import stage_name
from lt_modprof.profiles import folding
from lt_modprof.profiles.schema import ModuleRow, ProfileData
from lt_modprof.regression.diff import DiffData, compare
from lt_modprof.reporters import metrics, text, tidy_tables
from lt_modprof.trace.content import DEFAULT_MAX_BYTES
from lt_modprof.trace.document import save_profile

if TYPE_CHECKING:
    import pandas

PathLike = str | os.PathLike[str]


def _to_dict(data: msgspec.Struct) -> dict[str, Any]:
    return msgspec.json.decode(msgspec.json.encode(data), type=dict[str, Any])


class Profile(ProfileData, frozen=True):
    """One window's measurements. Its attributes are the fields of `to_dict()` (docs/formats.md)."""

    def top(self, k: int = 10) -> list[ModuleRow]:
        """The k modules with the most self time, equal numbered siblings summed into one row."""
        return folding.top(self.modules, k)

    def metrics(self, top_k: int = 10, watch: Sequence[str] = ()) -> dict[str, float]:
        """The keys and values that the callback logs (docs/metrics.md)."""
        patterns = [watch] if isinstance(watch, str) else watch
        return metrics.metrics(self, metrics.modules_to_log(self, top_k), patterns)

    def to_dict(self) -> dict[str, Any]:
        return _to_dict(self)

    def to_dataframe(self, table: tidy_tables.TidyTable = "modules") -> "pandas.DataFrame":
        """A tidy table of "modules", "operators" or "steps"."""
        import pandas

        columns, rows = tidy_tables.records(self, table)
        return pandas.DataFrame(rows, columns=columns)

    def save(self, path: PathLike) -> None:
        """Write JSON that `load` reads back, gzipped if the name ends in `.gz`."""
        with errors_without_secrets():
            save_profile(self, os.path.expanduser(path))

    def __str__(self) -> str:
        return text.report(self)

    def __repr__(self) -> str:
        return f"<Profile: {len(self.modules)} modules, {self.steps} steps, {self.device} time>"

    def _repr_html_(self) -> str:
        from lt_modprof.reporters import html

        return html.notebook_html(self)


class Diff(DiffData, frozen=True):
    """What changed between two profiles. Its attributes are the fields of `to_dict()` (docs/formats.md)."""

    def to_dict(self) -> dict[str, Any]:
        return _to_dict(self)

    def __str__(self) -> str:
        return text.diff_report(self)

    def __repr__(self) -> str:
        doubt = ", inconclusive" if self.verdict == "inconclusive" else ""
        return f"<Diff: {len(self.regressions)} regressions{doubt}>"


def as_profile(data: ProfileData) -> Profile:
    return Profile(**asdict(data))


def load(
    path: PathLike | Profile, stage: str | None = None, *, max_bytes: int = DEFAULT_MAX_BYTES
) -> Profile:
    """Read a torch.profiler trace, a saved profile, or a folder (its newest window, ranks merged).

    `stage` chooses among a folder's windows. By default they are training's, if it has any.
    A warning names any newer file that is passed over as damaged or stray.
    Raises ValueError, naming the file and the cause, for anything else, and for a file that unpacks
    to more than `max_bytes`.
    """
    chosen = None if stage is None else stage_name("stage", stage)
    if isinstance(path, Profile):
        check_stage("the profile", path, chosen)
        return path
    with errors_without_secrets():
        profile, choice = load_path(os.path.expanduser(path), max_bytes, stage=chosen)
    for note in choice.passed_over:
        warn(note)
    return as_profile(profile)


def diff(before: PathLike | Profile, after: PathLike | Profile) -> Diff:
    """Compare two profiles, or anything `load` takes. Raises ValueError for CPU time against CUDA time."""
    return Diff(**asdict(compare(load(before), load(after))))
