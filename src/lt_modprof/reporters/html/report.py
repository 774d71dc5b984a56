"""The view of one profile."""

from collections.abc import Sequence

from lt_modprof.profiles.folding import fold, top
from lt_modprof.profiles.schema import ROOT, Device, ModuleRow, ProfileData
from lt_modprof.reporters.html import memory_card, named_parts, tree
from lt_modprof.reporters.html.rank_lines import rank_lines
from lt_modprof.reporters.html.roofline import roofline
from lt_modprof.reporters.html.step import DEVICE_NAMES, measure
from lt_modprof.reporters.html.view import Advice, Node, Trend, View, short
from lt_modprof.reporters.html.work import WorkIndex
from lt_modprof.reporters.lost_time import bound_sentence
from lt_modprof.reporters.memory_text import run_peak
from lt_modprof.reporters.notes import notes, setting

_COSTLIEST_SHOWN = 5
_LOADER_RANGES_SHOWN = 100


def report_view(profile: ProfileData, trend: Trend | None = None, more_notes: Sequence[str] = ()) -> View:
    devices: list[Device] = ["cuda", "cpu"] if profile.device == "cuda" else ["cpu"]
    index = WorkIndex(profile)
    folded = index.attach(_tree(fold(profile.modules)), {row.name: row.group for row in profile.modules})
    instances = None
    if any(row.name != row.group for row in profile.modules):
        instances = index.attach(_tree(profile.modules), {row.name: row.name for row in profile.modules})
    phase_work = index.by_phase()
    costliest = [(row.name, short(row.times.self_ms)) for row in top(profile.modules, _COSTLIEST_SHOWN)]
    return View(
        kind="report",
        title=model_name(profile),
        subtitles=[subtitle(profile)],
        notes=[*notes(profile), *more_notes],
        measures=[measure(profile, device, device, DEVICE_NAMES[device]) for device in devices],
        advice=[
            Advice(
                code=each.code,
                cost_ms=None if each.is_caveat else each.cost_ms,
                up_to=each.up_to,
                message=each.message,
                module=each.module,
            )
            for each in profile.findings
        ],
        folded=folded,
        instances=instances,
        first_choice=costliest[0][0] if costliest else None,
        costliest=costliest,
        texts=index.texts,
        work=index.work,
        phase_work=phase_work,
        loaders=[
            ("training process" if r.loader is None else f"loader {r.loader} workers", r.name, r.calls, r.ms)
            for r in profile.loader_ranges[:_LOADER_RANGES_SHOWN]
        ],
        bound=bound_sentence(profile),
        idle=named_parts.idle(profile),
        kernel_kinds=named_parts.kernel_kinds(profile),
        budget=named_parts.budget(profile),
        ranges=named_parts.ranges(profile),
        callbacks=named_parts.callbacks(profile),
        ranks=rank_lines(profile, devices),
        memory_peak=run_peak(profile) or None,
        memory=memory_card.of_profile(profile),
        roofline=roofline(profile),
        trend=trend,
    )


def subtitle(profile: ProfileData) -> str:
    return setting(profile) + (
        "" if profile.logged_step is None else f", logged at step {profile.logged_step}"
    )


def model_name(profile: ProfileData) -> str:
    roots = [row for row in profile.modules if row.parent is None]
    return max(roots, key=lambda row: (row.name == ROOT, row.times.total_ms)).type if roots else "Trace"


def _tree(rows: Sequence[ModuleRow]) -> list[Node]:
    cuda = {row.name: row.cuda for row in rows if row.cuda}
    return tree.nodes(rows, ({"cuda": cuda} if cuda else {}) | {"cpu": {row.name: row.cpu for row in rows}})
