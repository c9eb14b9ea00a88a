"""Drift without labels: tonight's scores, bands and feature statistics against those stored with the model.

Each measure is a Kolmogorov-Smirnov distance: the largest gap between two cumulative shares. Its limit
grows as samples shrink, counting the rows of one video or customer as one.
"""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from heads.rows import Array
from heads.rows.sequences import value_counts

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


def describe(sample: pa.Table, groups: Array) -> dict[str, dict[str, Any]]:
    """A reference for each column of `sample`."""
    reference: dict[str, dict[str, Any]] = {}
    for name in sample.column_names:
        reference[name] = {"rows": _independent_rows(groups)}
        if pa.types.is_floating(sample[name].type):
            ordered = np.sort(sample[name].to_numpy()).astype(np.float64)
            points = np.quantile(ordered, QUANTILES, method="nearest")
            reference[name] |= {"points": points.tolist(), "cumulative": _cumulative(ordered, points).tolist()}
        else:
            reference[name]["shares"] = _shares(sample[name])
    return reference


def compare(reference: dict[str, dict[str, Any]], sample: pa.Table, groups: Array) -> dict[str, Any]:
    if not reference:
        return {"status": "no reference", "drifted": [], "measures": {}}
    critical = math.sqrt(math.log(2 * len(reference) / FALSE_ALARM_RATE) / 2)
    rows, measures = _independent_rows(groups), {}
    for name, stored in reference.items():
        if "shares" in stored:
            now = _shares(sample[name])
            distance = max(abs(now.get(band, 0) - stored["shares"].get(band, 0)) for band in now | stored["shares"])
        else:
            ordered, points, before = (
                np.sort(sample[name].to_numpy()),
                np.array(stored["points"]),
                np.array(stored["cumulative"]),
            )
            low, high = (_cumulative(ordered, points + side * SLACK * np.abs(points)) for side in (-1, 1))
            distance = max(0, (low - before).max(), (before - high).max())
        limit = max(SMALLEST_DRIFT, critical * math.sqrt(1 / rows + 1 / stored["rows"]))
        measures[name] = {"distance": float(distance), "limit": limit}
    drifted = [name for name, measure in measures.items() if measure["distance"] > measure["limit"]]
    blind = all(measure["limit"] >= 1 for measure in measures.values())
    return {
        "status": "drifted" if drifted else "too few rows" if blind else "ok",
        "drifted": drifted,
        "measures": measures,
    }
