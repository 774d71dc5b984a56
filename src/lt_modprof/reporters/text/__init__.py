"""The reports as text for a terminal."""

from collections.abc import Iterable, Sequence

from lt_modprof.profiles.schema import ProfileData
from lt_modprof.redaction import for_sharing
from lt_modprof.regression.diff import DiffData
from lt_modprof.regression.history.history_data import HistoryData
from lt_modprof.reporters.sections.advice import advice, advice_section
from lt_modprof.reporters.sections.blocks import paragraphs, report_of
from lt_modprof.reporters.sections.brief import brief_verdict
from lt_modprof.reporters.sections.diff_report import report_on_changes
from lt_modprof.reporters.sections.history_report import HistorySections
from lt_modprof.reporters.sections.module_groups import Grouping
from lt_modprof.reporters.sections.operator_reports import report_on_modules, report_on_operators
from lt_modprof.reporters.sections.profile_report import profile_report, summaries
from lt_modprof.reporters.text.drawing import draw, draw_within_width
from lt_modprof.reporters.text.terminal import sections

SCREEN_LINES = 40
_USUAL_TOP_K = 10


def summary(profile: ProfileData, top_k: int) -> str:
    """What is printed when training ends. It fits one screen, unless `top_k` asks for more rows."""
    extra = max(top_k - _USUAL_TOP_K, 0)
    return _first_that_fits(map(draw_within_width, summaries(profile, top_k, extra)), SCREEN_LINES + extra)


def _first_that_fits(texts: Iterable[str], lines: int) -> str:
    """Or else the last."""
    text = ""
    for text in texts:
        if text.count("\n") < lines:
            break
    return text


def report(profile: ProfileData, top_k: int = _USUAL_TOP_K, grouping: Grouping = None) -> str:
    return draw(profile_report(profile, top_k, grouping))


def with_notes(drawn: str, notes: Sequence[str]) -> str:
    return sections(draw(report_of(paragraphs(notes))), drawn)


def verdict_and_findings(profile: ProfileData) -> str:
    """For a tracker's page, which others read too."""
    return for_sharing(draw(report_of(brief_verdict(profile), advice_section(advice(profile)))))


def module_report(profile: ProfileData, pattern: str, top_k: int) -> str:
    return draw(report_on_modules(profile, pattern, top_k))


def operator_report(profile: ProfileData, pattern: str, top_k: int) -> str:
    return draw(report_on_operators(profile, pattern, top_k))


def history_report(history: HistoryData, top_k: int = _USUAL_TOP_K) -> str:
    """It fits one screen, unless `top_k` asks for more rows."""
    texts = map(draw, HistorySections(history).summaries(top_k))
    return next(texts) if top_k > _USUAL_TOP_K else _first_that_fits(texts, SCREEN_LINES)


def diff_report(diff: DiffData, top_k: int = _USUAL_TOP_K) -> str:
    return draw(report_on_changes(diff, top_k))
