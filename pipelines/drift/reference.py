"""Drift without labels: tonight's scores, bands and feature statistics against those stored with the model.

Each measure is a Kolmogorov-Smirnov distance: the largest gap between two cumulative shares. Its limit
grows as samples shrink, counting the rows of one video or customer as one.
"""

import math

import numpy as np
import pyarrow as pa

from heads.rows import Array
from heads.rows.sequences import value_counts
from pipelines.drift.results import Drift, Measure
from pipelines.registry.model_history import Distribution, Reference

FALSE_ALARM_RATE = 0.01
SMALLEST_DRIFT = 0.1  # a large sample can prove a smaller gap, but nobody wants waking for one
QUANTILES = np.linspace(0, 1, 101)
# Values this close count as equal. Otherwise rounding alone would move a nearly constant statistic.
SLACK = 0.01


def _independent_rows(groups: Array) -> float:
    sizes = np.unique(groups, return_counts=True)[1]
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def _shares(column: pa.ChunkedArray) -> dict[str, float]:
    return {name: count / len(column) for name, count in value_counts(column).items()}


def _cumulative(ordered: Array, points: Array) -> Array:
    shares: Array = np.searchsorted(ordered, points, side="right") / len(ordered)
    return shares


def describe(sample: pa.Table, groups: Array) -> Reference:
    """A reference for each column of `sample`."""
    rows, reference = _independent_rows(groups), {}
    for name in sample.column_names:
        if pa.types.is_floating(sample[name].type):
            ordered = np.sort(sample[name].to_numpy()).astype(np.float64)
            points = np.quantile(ordered, QUANTILES, method="nearest")
            cumulative = _cumulative(ordered, points)
            reference[name] = Distribution(rows=rows, points=points.tolist(), cumulative=cumulative.tolist())
        else:
            reference[name] = Distribution(rows=rows, shares=_shares(sample[name]))
    return reference


def compare(reference: Reference, sample: pa.Table, groups: Array) -> Drift:
    if not reference:
        return Drift.unknown("no reference")
    critical = math.sqrt(math.log(2 * len(reference) / FALSE_ALARM_RATE) / 2)
    rows, measures = _independent_rows(groups), {}
    for name, stored in reference.items():
        limit = max(SMALLEST_DRIFT, critical * math.sqrt(1 / rows + 1 / stored.rows))
        measures[name] = Measure(distance=_distance(stored, sample[name]), limit=limit)
    if drifted := [name for name, measure in measures.items() if measure.distance > measure.limit]:
        return Drift(status="drifted", drifted=drifted, measures=measures)
    could_show = any(measure.limit < 1 for measure in measures.values())
    return Drift(status="ok" if could_show else "too few rows", drifted=[], measures=measures)


def _distance(stored: Distribution, column: pa.ChunkedArray) -> float:
    if stored.shares is not None:
        now = _shares(column)
        return max(abs(now.get(name, 0) - stored.shares.get(name, 0)) for name in now | stored.shares)
    ordered, points, before = np.sort(column.to_numpy()), np.array(stored.points), np.array(stored.cumulative)
    slack = SLACK * np.abs(points)
    at_least = _cumulative(ordered, points - slack)
    at_most = _cumulative(ordered, points + slack)
    return float(max(0, (at_least - before).max(), (before - at_most).max()))
