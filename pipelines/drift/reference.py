"""Drift without labels: tonight's scores, bands and feature statistics against those stored with the model.

Bands are judged by their counts (`counts.py`). Any other measure is a Kolmogorov-Smirnov distance: the largest gap
between two cumulative shares. Limits grow as samples shrink, counting the rows of one video or customer as one.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from heads.rows import Array
from heads.rows.sequences import value_counts
from heads.spec import BAND, HeadSpec
from pipelines.drift import counts
from pipelines.drift.feature_stats import DISTANCE, SIZE
from pipelines.drift.results import Drift, Measure
from pipelines.registry.model_history import Distribution, Reference

FALSE_ALARM_RATE = 0.01
SMALLEST_DRIFT = 0.1  # a large sample can prove a smaller gap, but nobody wants waking for one
QUANTILES = np.linspace(0, 1, 101)
# Values this close count as equal. Otherwise rounding alone would move a nearly constant statistic.
SLACK = 0.01


def independent_rows(groups: Array) -> float:
    sizes = np.unique(groups, return_counts=True)[1]
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def _shares(column: pa.ChunkedArray) -> dict[str, float]:
    return {name: count / len(column) for name, count in value_counts(column).items()}


def _cumulative(ordered: Array, points: Array) -> Array:
    shares: Array = np.searchsorted(ordered, points, side="right") / len(ordered)
    return shares


def describe(sample: pa.Table, groups: Array) -> Reference:
    """A reference for each column of `sample`."""
    rows, reference = independent_rows(groups), {}
    for name in sample.column_names:
        if pa.types.is_floating(sample[name].type):
            ordered = np.sort(sample[name].to_numpy()).astype(np.float64)
            points = np.quantile(ordered, QUANTILES, method="nearest")
            cumulative = _cumulative(ordered, points)
            reference[name] = Distribution(rows=rows, points=points.tolist(), cumulative=cumulative.tolist())
        else:
            reference[name] = Distribution(rows=rows, shares=_shares(sample[name]))
    return reference


def compare(
    spec: HeadSpec, reference: Reference, sample: pa.Table, groups: Array, bands: Mapping[str, int] | None = None
) -> Drift:
    """`bands` counts all the rows that the `sample` was drawn from."""
    if not reference:
        return Drift.unknown("no reference")
    critical = math.sqrt(math.log(2 * len(reference) / FALSE_ALARM_RATE) / 2)
    rows, of_bands, gaps = independent_rows(groups), {}, {}
    for name, stored in reference.items():
        if stored.shares is not None:
            found = bands or value_counts(sample[BAND])
            of_bands = counts.against_training(spec, stored, found, independent_share=rows / len(sample))
            continue
        gap = _Gap.between(stored, sample[name].to_numpy())
        limit = max(SMALLEST_DRIFT, critical * math.sqrt(1 / rows + 1 / stored.rows))
        gaps[name] = Measure(distance=gap.size, limit=limit, words=gap.in_words(name, spec))
    could_show = any(measure.limit < 1 for measure in gaps.values())
    return Drift.unknown("ok" if could_show else "too few rows").with_measures(of_bands | _in_order(gaps))


def _in_order(gaps: dict[str, Measure]) -> dict[str, Measure]:
    """The score first. The directions stand for nothing by themselves, so the worst speaks for them all."""
    directions = {name: gap for name, gap in gaps.items() if "_direction_" in name}
    worst = max(directions.values(), key=lambda gap: gap.distance, default=None)
    others = {name: gaps[name] for name in reversed(gaps) if name not in directions}
    return others | {name: gap.updated(words=worst.words) for name, gap in directions.items() if worst}


@dataclass(frozen=True)
class _Gap:
    size: float
    at: float  # the value where it is widest
    usual_above: float  # the share of the rows above that
    above: float
    median_ratio: float

    @classmethod
    def between(cls, stored: Distribution, values: Array) -> Self:
        ordered, points, before = np.sort(values), np.array(stored.points), np.array(stored.cumulative)
        lower, median, upper = np.quantile(points, [0.25, 0.5, 0.75])
        slack = SLACK * np.maximum(np.abs(points), upper - lower)
        too_many = _cumulative(ordered, points - slack) - before
        too_few = before - _cumulative(ordered, points + slack)
        gaps = np.maximum(too_many, too_few).clip(min=0)
        widest = int(gaps.argmax())
        above = 1 - float(_cumulative(ordered, points)[widest])
        ratio = ordered[len(ordered) // 2] / median if median else 1
        return cls(float(gaps[widest]), float(points[widest]), 1 - float(before[widest]), above, float(ratio))

    def in_words(self, name: str, spec: HeadSpec) -> str:
        if name == spec.bands.score_column:
            return f"{self.above:.0%} of the rows score above {self.at:.2g}, usually {self.usual_above:.0%}"
        if name not in (SIZE, DISTANCE):
            return f"the features have shifted, by as much as moving {self.size:.0%} of the rows would"
        what = "size" if name == SIZE else "distance from the training rows' mean"
        if abs(self.median_ratio - 1) > 2 * SLACK:
            return f"the features' {what} is {self.median_ratio:,.2f} times the usual"
        return f"the features' {what} has changed for {self.size:.0%} of the rows"
