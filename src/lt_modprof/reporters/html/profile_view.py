"""The view of one profile."""

from collections.abc import Sequence

from msgspec.structs import replace

from lt_modprof.profiles.folding import fold, top
from lt_modprof.profiles.schema import Device, ModuleRow, ProfileData, Times
from lt_modprof.reporters.html.operator_index import OperatorIndex
from lt_modprof.reporters.html.tree_nodes import tree_nodes
from lt_modprof.reporters.html.view import Node, View
from lt_modprof.reporters.sections.advice import advice
from lt_modprof.reporters.sections.flop_rates import roofline
from lt_modprof.reporters.sections.headline import model_name, subtitle
from lt_modprof.reporters.sections.job_words import state_sentence
from lt_modprof.reporters.sections.lost_time import ShareLine, idle_lines, kind_lines
from lt_modprof.reporters.sections.memory_use import memory_card, run_peak
from lt_modprof.reporters.sections.module_groups import by_type
from lt_modprof.reporters.sections.notes import notes
from lt_modprof.reporters.sections.rank_times import rank_lines
from lt_modprof.reporters.sections.run_budget import run_budget
from lt_modprof.reporters.sections.step_bar import measure
from lt_modprof.reporters.sections.trend import Trend
from lt_modprof.reporters.sections.user_ranges import callback_lines, loader_lines, range_lines
from lt_modprof.reporters.sections.values import DEVICE_NAMES, short
from lt_modprof.reporters.sections.verdict import bound_sentence

# The page has more room than a terminal.
MEMORY_ROWS_SHOWN = 15
_COSTLIEST_SHOWN = 5
_IDLE_SHOWN = 9
_RANGES_SHOWN = 100
_ROOFLINE_POINTS = 40
_MIN_BUDGET_SHARE = 0.002
_TYPE = "type:"  # before a class's name, which a module may have too


def report_view(profile: ProfileData, trend: Trend | None = None, more_notes: Sequence[str] = ()) -> View:
    devices: list[Device] = ["cuda", "cpu"] if profile.device == "cuda" else ["cpu"]
    index = OperatorIndex(profile)
    folded = index.attach(_tree(fold(profile.modules)), {row.name: row.group for row in profile.modules})
    instances = None
    if any(row.name != row.group for row in profile.modules):
        instances = index.attach(_tree(profile.modules), {row.name: row.name for row in profile.modules})
    types = index.attach(_types(profile.modules), {row.name: _TYPE + row.type for row in profile.modules})
    phase_work = index.by_phase()
    costliest = [(row.name, short(row.times.self_ms)) for row in top(profile.modules, _COSTLIEST_SHOWN)]
    return View(
        kind="report",
        title=model_name(profile),
        subtitles=[subtitle(profile)],
        notes=[*notes(profile), *more_notes],
        measures=[measure(profile, device, device, DEVICE_NAMES[device]) for device in devices],
        advice=advice(profile),
        folded=folded,
        instances=instances,
        types=types,
        first_choice=costliest[0][0] if costliest else None,
        costliest=costliest,
        texts=index.texts,
        work=index.work,
        phase_work=phase_work,
        loaders=loader_lines(profile, _RANGES_SHOWN),
        bound=bound_sentence(profile),
        idle=_rounded(idle_lines(profile, _IDLE_SHOWN)),
        kernel_kinds=_rounded(kind_lines(profile)),
        budget=run_budget(profile, _MIN_BUDGET_SHARE),
        job_state=state_sentence(profile.job),
        ranges=range_lines(profile, _RANGES_SHOWN),
        callbacks=callback_lines(profile),
        ranks=rank_lines(profile, devices),
        memory_peak=run_peak(profile) or None,
        memory=memory_card(profile, MEMORY_ROWS_SHOWN),
        roofline=roofline(profile, _ROOFLINE_POINTS),
        trend=trend,
    )


def _rounded(lines: Sequence[ShareLine]) -> list[ShareLine]:
    return [replace(line, ms=short(line.ms), share=line.share and short(line.share)) for line in lines]


def _types(modules: Sequence[ModuleRow]) -> list[Node]:
    nodes = _tree([replace(row, name=_TYPE + row.name, group=_TYPE + row.name) for row in by_type(modules)])
    return [replace(node, label=node.type, leaf=node.type) if node.name else node for node in nodes]


def _tree(rows: Sequence[ModuleRow]) -> list[Node]:
    measures: dict[str, dict[str, Times]] = {}
    if cuda := {row.name: row.cuda for row in rows if row.cuda}:
        measures["cuda"] = cuda
    measures["cpu"] = {row.name: row.cpu for row in rows}
    return tree_nodes(rows, measures)
