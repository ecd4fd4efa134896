"""The geometry of the page's two charts, which a template draws as SVG."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from autoremat.plan.report.curve import Curve
from autoremat.plan.report.summary import share
from autoremat.solve.timeline import Timeline

WIDTH, HEIGHT = 440, 220
_MOST_TICKS = 6
_BYTES = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SECONDS = {"ms": 1e-3, "s": 1.0}
_PERCENT = {"%": 0.01}

Pair = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """Runs from zero to `end`, over `pixels`."""

    title: str
    end: float
    pixels: int
    ticks: list[tuple[float, str]]

    @classmethod
    def reaching(cls, most: float, pixels: int, title: str, units: Mapping[str, float]) -> Axis:
        unit = max(
            (name for name in units if units[name] <= most),
            key=units.__getitem__,
            default=next(iter(units)),
        )
        span = max(most / units[unit], 1e-6)
        decade = 10 ** math.floor(math.log10(span / _MOST_TICKS))
        step = next(
            decade * each for each in (1, 2, 5, 10, 20) if decade * each * _MOST_TICKS >= span
        )
        count = math.ceil(span / step)
        ticks = [(round(pixels * i / count, 1), f"{i * step:g}") for i in range(count + 1)]
        return cls(f"{title} ({unit})", count * step * units[unit], pixels, ticks)

    def at(self, value: float) -> float:
        return round(self.pixels * value / self.end, 1)


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    series: Mapping[str, Sequence[Pair]]

    def placed(self, name: str) -> list[Pair]:
        return [(self.x.at(x), round(HEIGHT - self.y.at(y), 1)) for x, y in self.series[name]]


def timeline_chart(before: Timeline, after: Timeline, budget_bytes: int) -> Chart:
    series = {"before": _steps(before), "after": _steps(after)}
    seconds, most_bytes = _extent(series.values())
    x = Axis.reaching(seconds, WIDTH, "time in the step", _SECONDS)
    y = Axis.reaching(max(most_bytes, budget_bytes), HEIGHT, "memory", _BYTES)
    return Chart(x, y, series | {"budget": [(0, budget_bytes), (x.end, budget_bytes)]})


def curve_chart(curve: Curve, peak_bytes: int, extra_seconds: float) -> Chart:
    """The curve, with the step before and after the plan marked on it."""
    whole = curve.baseline_seconds
    series: dict[str, Sequence[Pair]] = {
        "curve": sorted((x.peak_bytes, share(x.extra_seconds, whole)) for x in curve.points),
        "before": [(curve.baseline_peak_bytes, 0.0)],
        "after": [(peak_bytes, share(extra_seconds, whole))],
    }
    most_bytes, most_added = _extent(series.values())
    x = Axis.reaching(most_bytes, WIDTH, "peak", _BYTES)
    return Chart(x, Axis.reaching(max(most_added, 0.01), HEIGHT, "added time", _PERCENT), series)


def _steps(timeline: Timeline) -> list[Pair]:
    """The corners of a timeline, drawn as a staircase."""
    corners: list[Pair] = [(0.0, 0)]
    for end, held in timeline:
        corners += [(corners[-1][0], held), (end, held)]
    return [*corners, (corners[-1][0], 0)]


def _extent(series: Iterable[Sequence[Pair]]) -> Pair:
    across, up = zip(*(pair for each in series for pair in each), strict=True)
    return max(across), max(up)
