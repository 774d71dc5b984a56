"""Where the marks of a history's chart lie. The page draws them as SVG, with no script."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import floor, log10

from lt_modprof.profiles.labels import figure
from lt_modprof.regression.history.history_data import Curve

WIDTH, HEIGHT = 520, 170
LEFT, RIGHT, TOP, BOTTOM = 48, 14, 20, 22  # margins
_LEAST_RANGE = 0.3  # of the highest time, so that noise does not look like a change
_LABELS = 5
_MOST_DOTS = 200


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    text: str


@dataclass(frozen=True)
class ChangeMark:
    left: float
    right: float
    number: int  # of its comparison
    outcome: str  # for this curve: "slower", "faster" or "same"
    text: str


@dataclass(frozen=True)
class Chart:
    title: str
    line: str  # an SVG path, with a gap at each unknown time
    dots: list[Mark]
    levels: list[Mark]
    labels: list[Mark]
    changes: list[ChangeMark]


def x_of(place: float, count: int) -> float:
    return round(LEFT + (place + 0.5) / count * (WIDTH - LEFT - RIGHT), 1)


def chart_of(
    title: str, curve: Curve, names: Sequence[str], tips: Sequence[str], changes: list[ChangeMark]
) -> Chart:
    """`names` and `tips` are the runs'."""
    count = len(curve.ms)
    levels = _levels([ms for ms in curve.ms if ms is not None])

    def y_of(ms: float) -> float:
        return round(TOP + (levels[-1] - ms) / (levels[-1] - levels[0]) * (HEIGHT - TOP - BOTTOM), 1)

    dots, path = [], []
    for place, ms in enumerate(curve.ms):
        if ms is not None:
            dots.append(Mark(x_of(place, count), y_of(ms), f"{tips[place]}: {figure(ms, 4)} ms"))
            goes_on = place > 0 and curve.ms[place - 1] is not None
            path.append(f"{'L' if goes_on else 'M'}{dots[-1].x},{dots[-1].y}")
    labelled = sorted({round(step * (count - 1) / (_LABELS - 1)) for step in range(_LABELS)})
    return Chart(
        title=title,
        line="".join(path),
        dots=dots if count <= _MOST_DOTS else [],
        levels=[Mark(LEFT, y_of(ms), figure(ms)) for ms in levels],
        labels=[Mark(x_of(place, count), HEIGHT - 6, names[place]) for place in labelled],
        changes=changes,
    )


def _levels(times: Sequence[float]) -> list[float]:
    """Round ones that enclose the times."""
    least, most = min(times, default=0.0), max(times, default=0.0) or 1.0
    margin = max(_LEAST_RANGE * most - (most - least), 0) / 2
    least, most = max(least - margin, 0.0), most + margin
    power = 10 ** floor(log10((most - least) / 3))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= (most - least) / 4)
    return [step * count for count in range(floor(least / step), floor(most / step) + 2)]
