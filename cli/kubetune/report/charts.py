"""Line charts, as coordinates for the page's SVG."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from pydantic.alias_generators import to_snake

from kubetune.report.runs import Run
from kubetune_api.records import BUILT_IN_METRICS

Point = tuple[float, float]

_MOST_POINTS = 400
_MOST_MARKS = 60
_TICKS = 5
_WORDS = {"f1": "F1", "kl": "KL", "truncatedRatio": "Share of replies cut off"}


class Frame(NamedTuple):
    width: int
    height: int
    left: int
    right: int
    top: int
    bottom: int


FRAME = Frame(width=520, height=260, left=62, right=502, top=12, bottom=232)


@dataclass(frozen=True)
class Series:
    run: int
    line: list[Point]
    dots: Sequence[tuple[str, Point]] = ()
    """Evaluations, each with its split."""


class Chart:
    def __init__(self, title: str, series: list[Series], runs: Sequence[Run]) -> None:
        self.title, self.series = title, series
        points = [point for one in series for point in (*one.line, *(point for _, point in one.dots))]
        self._last_step = max(1, *(len(run.steps) for run in runs))
        self.steps = [int(tick) for tick in _ticks(0, self._last_step, least=1) if tick <= self._last_step]
        self.values = _ticks(min(value for _, value in points), max(value for _, value in points))
        self.marks = [
            (number, kind, step)
            for number, run in enumerate(runs)
            for kind, steps in {"merge": run.merges, "restart": [start.step for start in run.restarts]}.items()
            if len(steps) <= _MOST_MARKS
            for step in steps
        ]

    def x(self, step: float) -> float:
        return round(FRAME.left + (FRAME.right - FRAME.left) * step / self._last_step, 1)

    def y(self, value: float) -> float:
        share = (value - self.values[0]) / (self.values[-1] - self.values[0])
        return round(FRAME.bottom - (FRAME.bottom - FRAME.top) * share, 1)

    def path(self, line: list[Point]) -> str:
        """Build a line's SVG path. The last point comes twice, so that a line of one point is drawn too."""
        return " ".join(f"{self.x(step)},{self.y(value)}" for step, value in [*line, *line[-1:]])


def charts_of(runs: Sequence[Run]) -> list[Chart]:
    curves: dict[str, Callable[[Run], Iterator[Point]]] = {
        "Learning rate": lambda run: ((step.step, step.learning_rate) for step in run.steps),
        "Tokens per second": lambda run: (
            (step.step, step.tokens / step.seconds) for step in run.steps if step.seconds
        ),
        "Gradient norm": lambda run: ((step.step, step.grad_norm) for step in run.steps),
    }
    names = dict.fromkeys(
        name for run in runs for record in (*run.steps, *run.evaluations) for name in record.metric_values
    )
    metrics = {name: [_figure_series(name, *numbered) for numbered in enumerate(runs)] for name in names}
    first = [
        name for name in ("reward", *(name for name in names if name not in BUILT_IN_METRICS), "loss") if name in names
    ]
    drawn = [
        *((words(name), metrics.pop(name)) for name in first),
        *(
            (title, [Series(number, _thinned(list(curve(run)))) for number, run in enumerate(runs)])
            for title, curve in curves.items()
        ),
        *((words(name), series) for name, series in metrics.items()),
    ]
    return [Chart(title, series, runs) for title, series in drawn if any(s.line or s.dots for s in series)]


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


def words(name: str) -> str:
    """Put a figure's name into words. A scorer's stays as the job wrote it."""
    if name not in BUILT_IN_METRICS:
        return name
    return _WORDS.get(name) or to_snake(name).replace("_", " ").capitalize()


def _figure_series(name: str, number: int, run: Run) -> Series:
    line: list[Point] = [(step.step, metrics[name]) for step in run.steps if name in (metrics := step.metric_values)]
    dots = [
        (r.split, (r.step, r.metric_values[name]))
        for r in run.evaluations
        if math.isfinite(r.metric_values.get(name, math.nan))
    ]
    return Series(number, _thinned(line), dots)


def _thinned(points: list[Point]) -> list[Point]:
    """Thin a long run out to the means of neighbouring steps."""
    points = [point for point in points if math.isfinite(point[1])]
    size = max(1, math.ceil(len(points) / _MOST_POINTS))
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in group), fmean(value for _, value in group)) for group in groups]


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Choose round numbers that enclose the range."""
    if math.isclose(low, high, rel_tol=1e-3, abs_tol=1e-30):
        low, high = min(0, 2 * low), max(0, 2 * high) or float(low == 0)
    rough = max((high - low) / _TICKS, least)
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    return [gap * count for count in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
