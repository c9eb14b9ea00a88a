"""The cluster bootstrap, and what an assessment is made of.

A resample is a weight for each group of rows. A metric sums what it needs by group once, and then gets
all resamples from one matrix product, so a million rows cost little more than a thousand.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from heads.rows import Array

RESAMPLES = 1000
MAX_BUCKETS = 1000
MIN_GROUPS = 10  # resampling fewer videos or customers overstates the confidence


class MetricOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    top_k: int = Field(100, gt=0)
    false_alarm_rate: float = Field(0.1, gt=0, lt=1)


@lru_cache(maxsize=1)  # nights and slices mostly have the same number, and drawing takes longer than their figures
def _weights(buckets: int) -> Array:
    drawn = np.random.default_rng(1).multinomial(buckets, np.full(buckets, 1 / buckets), RESAMPLES)
    return np.vstack([np.ones(buckets), drawn])


class Resamples:
    """`weights` [1 + RESAMPLES, buckets]: the sample itself, then its resamples.

    The same `groups` give the same resamples, which is what pairs the figures of two models. Past
    MAX_BUCKETS groups, whole groups are dealt at random into buckets and those are resampled.
    """

    def __init__(self, groups: Array) -> None:
        distinct, self.group_of = np.unique(groups, return_inverse=True)
        self.groups = len(distinct)
        self.buckets = min(self.groups, MAX_BUCKETS)
        bucket_of_group = np.random.default_rng(0).permutation(self.groups) % self.buckets
        self.bucket_of = bucket_of_group[self.group_of]
        self.weights = _weights(self.buckets)

    def total(self, values: Array, rows: Array | slice = slice(None)) -> Array:
        """The sum in each resample of `values`, which belong to `rows`."""
        totals: Array = self.weights @ np.bincount(self.bucket_of[rows], values, self.buckets)
        return totals

    def mean(self, values: Array, rows: Array | slice = slice(None)) -> Array:
        return ratio(self.total(values, rows), self.total(np.ones(len(values)), rows))

    def histogram(self, bins: Array, size: int, values: Array, rows: Array | slice = slice(None)) -> Array:
        """`total` for each of `size` bins: [1 + RESAMPLES, size]."""
        cells = np.bincount(self.bucket_of[rows] * size + bins, values, self.buckets * size)
        totals: Array = self.weights @ cells.reshape(self.buckets, size)
        return totals


def ratio(top: Array, bottom: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        quotient: Array = top / bottom
    return quotient


@dataclass(frozen=True)
class Metric:
    """`draws` and `baseline` hold the sample's figure first, then one for each resample."""

    title: str
    draws: Array = field(default_factory=lambda: np.full(1 + RESAMPLES, np.nan))
    baseline: Array | float = np.nan
    higher_is_better: bool = True
    undefined: str | None = None
    rests_on: int | None = None  # how many groups, where that may be far fewer than have either class

    @property
    def baseline_draws(self) -> Array:
        return np.broadcast_to(self.baseline, self.draws.shape)

    def summary(self, groups: int) -> dict[str, float | str | None]:
        """The figure, its 95% interval (given enough `groups`) and its baseline; or why there is none."""
        if self.undefined:
            return {"title": self.title, "value": None, "undefined": self.undefined}
        groups = groups if self.rests_on is None else min(groups, self.rests_on)
        low, high = np.nanquantile(self.draws, [0.025, 0.975]) if groups >= MIN_GROUPS else (np.nan, np.nan)
        figures = {"value": self.draws[0], "low": low, "high": high, "baseline": self.baseline_draws[0]}
        return {"title": self.title} | {key: float(x) if np.isfinite(x) else None for key, x in figures.items()}


class Guide(NamedTuple):
    """The line of a model that knows nothing, or of a perfect one."""

    label: str
    x: Array
    y: Array


@dataclass(frozen=True)
class Chart:
    """Named series of (x, y)."""

    title: str
    x_label: str
    y_label: str
    series: dict[str, tuple[Array, Array]]
    guide: Guide | None = None
    histogram: bool = False  # then x has the edges of the bins
    log_x: bool = False
    log_y: bool = False


@dataclass(frozen=True)
class Assessment:
    metrics: dict[str, Metric]
    charts: Callable[[], list[Chart]] = list  # on request, since slices, nights and the gate show none
    confusion: dict[str, dict[str, int]] | None = None  # true class, then predicted class
