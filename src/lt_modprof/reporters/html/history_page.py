"""What the page of a history holds: charts whose marks link to the comparisons."""

from dataclasses import dataclass

from lt_modprof.regression.history.history_data import Curve, HistoryData
from lt_modprof.reporters.html.history_chart import ChangeMark, Chart, chart_of, x_of
from lt_modprof.reporters.sections.blocks import Section
from lt_modprof.reporters.sections.history_report import HistorySections, commit_of, curve_name, start_of
from lt_modprof.reporters.sections.values import clipped

_LABEL_LENGTH = 14


@dataclass(frozen=True)
class SeriesCard:
    heading: str
    charts: list[Chart]
    table: Section


@dataclass(frozen=True)
class HistoryPage:
    verdict: Section
    sentences: list[str]  # of the changes, which are numbered from 1
    remarks: Section
    series: list[SeriesCard]
    comparisons: list[Section]


def history_page(history: HistoryData) -> HistoryPage:
    sections = HistorySections(history)
    cards = [_card(history, sections, number) for number in range(len(history.series))]
    return HistoryPage(
        verdict=sections.verdict(len(sections.turns))[:1],
        sentences=[sections.sentence(turn) for turn in sections.turns],
        remarks=sections.remarks(len(history.series), len(history.skipped)),
        series=sorted(cards, key=lambda card: not card.charts),
        comparisons=[sections.comparison(turn) for turn in sections.turns],
    )


def _card(history: HistoryData, sections: HistorySections, number: int) -> SeriesCard:
    runs = sections.runs_of(number)
    places = {run.path: place for place, run in enumerate(runs)}
    names = [clipped(sections.names[run.path], _LABEL_LENGTH) for run in runs]
    tips = [
        ", ".join(filter(None, (sections.names[run.path], start_of(run), commit_of(run)))) for run in runs
    ]

    def marks(curve: Curve) -> list[ChangeMark]:
        found = []
        for count, turn in enumerate(sections.turns, 1):
            if turn.series != number:
                continue
            outcome = "same"
            for change in turn.changes:
                if change.key == curve.key:
                    outcome = "slower" if change.increase_ms > 0 else "faster"
            left = x_of(places[turn.first.run] - 0.5, len(runs))
            right = x_of(places[turn.first.until], len(runs)) if turn.first.until else left
            found.append(ChangeMark(left, right, count, outcome, sections.title(turn)))
        return sorted(found, key=lambda mark: mark.left - mark.right)  # a wide one must not cover the others

    curves = history.series[number].curves if len(runs) > 1 else ()
    charts = [chart_of(curve_name(curve), curve, names, tips, marks(curve)) for curve in curves]
    return SeriesCard(sections.heading(number), charts, sections.run_table(number, len(runs))[1:])
