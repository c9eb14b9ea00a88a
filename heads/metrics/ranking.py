"""How well scores put positives above negatives. scikit-learn gives the figures, the bootstrap their spread."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from heads.metrics.bootstrap import Chart, Guide, Metric, Resamples, ratio
from heads.rows import Array

LEVELS = 512
CHART_POINTS = 400
SMALL_SCORE, LOWEST_DRAWN = 0.1, 1e-6
TOP_HEAVY_ENDS = np.array([0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.975, 0.99])  # of bins, where positives are rare
UNIT = np.array([0.0, 1.0])


class _Counts(NamedTuple):
    """[1 + RESAMPLES, thresholds]: the rows at or above each threshold, from a leading zero."""

    true_positives: Array
    false_positives: Array


class _Roc(NamedTuple):
    false_rate: Array
    recall: Array


class Ranking:
    def __init__(self, scores: Array, positive: Array, resamples: Resamples, rows: Array | None = None) -> None:
        """`rows` says which row each score belongs to, when they are not one for one."""
        self.scores = scores
        self.positive = positive
        self._resamples = resamples
        self._rows = slice(None) if rows is None else rows
        self.undefined = None
        if positive.all() or not positive.any():
            self.undefined = f"needs both classes; {positive.sum()} of {len(positive)} are positive"

    @cached_property
    def _counts(self) -> _Counts:
        """Thresholds are thinned to LEVELS quantiles of each class: enough for a spread, at a fixed cost."""
        ranks = np.linspace(0, 1, LEVELS)
        by_class = [self.scores[self.positive], self.scores[~self.positive]]
        edges = np.unique([np.quantile(scores, ranks, method="nearest") for scores in by_class])
        level = 1 + len(edges) - np.searchsorted(edges, self.scores, side="right")
        positives = self._resamples.histogram(level, len(edges) + 1, self.positive, self._rows)
        negatives = self._resamples.histogram(level, len(edges) + 1, ~self.positive, self._rows)
        return _Counts(positives.cumsum(1), negatives.cumsum(1))

    @cached_property
    def _roc(self) -> _Roc:
        from sklearn.metrics import roc_curve  # scoring must not pay for importing it

        false_rate, recall, _ = roc_curve(self.positive, self.scores, drop_intermediate=False)
        return _Roc(false_rate, recall)

    @property
    def _prevalence(self) -> Array:
        return self._resamples.mean(self.positive, self._rows)

    def _metric(
        self, title: str, exact: Callable[[], float], spread: Callable[[Array, Array], Array], baseline: Array | float
    ) -> Metric:
        if self.undefined:
            return Metric(title, undefined=self.undefined)
        draws = spread(self._counts.true_positives, self._counts.false_positives)
        around_exact = draws - draws[0] + exact()
        return Metric(title, around_exact.clip(0, 1), baseline)

    def auroc(self, title: str) -> Metric:
        from sklearn.metrics import auc

        def spread(true: Array, false: Array) -> Array:
            return ratio(np.asarray(np.trapezoid(true, false)), true[:, -1] * false[:, -1])

        return self._metric(title, lambda: auc(self._roc.false_rate, self._roc.recall), spread, 0.5)

    def average_precision(self, title: str) -> Metric:
        def spread(true: Array, false: Array) -> Array:
            precision = true / np.maximum(true + false, 1)
            return ratio((np.diff(true) * precision[:, 1:]).sum(1), true[:, -1])

        def exact() -> float:
            positives = self.positive.sum()
            true, false = self._roc.recall * positives, self._roc.false_rate * (len(self.scores) - positives)
            return float(spread(true.round()[None], false.round()[None])[0])

        return self._metric(title, exact, spread, self._prevalence)

    def recall_at(self, title: str, false_rate: float) -> Metric:
        def spread(true: Array, false: Array) -> Array:
            allowed = false <= false_rate * false[:, -1:]
            return ratio(np.where(allowed, true, 0).max(1), true[:, -1])

        def exact() -> float:
            return float(self._roc.recall[self._roc.false_rate <= false_rate].max())

        return self._metric(title, exact, spread, false_rate)

    def precision_in_top(self, title: str, k: int) -> Metric:
        """Rows tied at the cut share the places left, so the order of rows doesn't matter."""
        if len(self.scores) < k:
            return Metric(title, undefined=f"there are only {len(self.scores)} rows")
        cut = np.partition(self.scores, -k)[-k]
        above = self.scores > cut
        tied = self.scores == cut
        share = above.astype(np.float64)
        share[tied] = (k - above.sum()) / tied.sum()
        hits = self._resamples.total(share * self.positive, self._rows)
        places = self._resamples.total(share, self._rows)
        return Metric(title, ratio(hits, places), self._prevalence)

    def charts(self, score_name: str, class_names: tuple[str, str]) -> list[Chart]:
        """The PR and ROC curves, the reliability diagram and the score distribution."""
        distribution = self._distribution(score_name, class_names)
        if self.undefined:
            return [distribution]
        false_rate = _thin(self._roc.false_rate)
        recall = _thin(self._roc.recall)
        prevalence = self.positive.mean()
        true_share = recall[1:] * prevalence
        false_share = false_rate[1:] * (1 - prevalence)
        precision = true_share / (true_share + false_share)
        flat = Guide("chance", UNIT, np.full(2, prevalence))
        diagonal = Guide("chance", UNIT, UNIT)
        return [
            Chart("Precision and recall", "recall", "precision", {"model": (recall[1:], precision)}, flat),
            Chart("ROC", "false-positive rate", "recall", {"model": (false_rate, recall)}, diagonal),
            self._reliability(score_name),
            distribution,
        ]

    @cached_property
    def _score_axis(self) -> Array:
        """Its two ends. Where most scores are small it is logarithmic, or they would all lie at its left edge."""
        if np.median(self.scores) >= SMALL_SCORE:
            return UNIT
        lowest = max(np.quantile(self.scores, 0.02), LOWEST_DRAWN)
        return np.array([10 ** np.floor(np.log10(lowest)), 1])

    def _reliability(self, score_name: str) -> Chart:
        is_log = bool(self._score_axis[0])
        ends = TOP_HEAVY_ENDS if is_log else np.arange(1, 10) / 10
        bins = [rows for rows in np.split(np.argsort(self.scores), (ends * len(self.scores)).astype(int)) if len(rows)]
        claimed = np.array([self.scores[rows].mean() for rows in bins])
        seen = np.array([self.positive[rows].mean() for rows in bins])
        drawn = seen > 0 if is_log else slice(None)
        ideal = Guide("ideal", self._score_axis, self._score_axis)
        series = {"model": (claimed[drawn], seen[drawn])}
        return Chart("Reliability", score_name, "share positive", series, ideal, log_x=is_log, log_y=is_log)

    def _distribution(self, score_name: str, class_names: tuple[str, str]) -> Chart:
        least, most = self._score_axis
        edges = np.geomspace(least, most, 21) if least else np.linspace(least, most, 21)
        series = {}
        for name, in_class in zip(class_names, (~self.positive, self.positive), strict=True):
            if in_class.any():
                counts, _ = np.histogram(self.scores[in_class].clip(min=least), edges)
                series[name] = (edges, counts / in_class.sum())
        return Chart(
            "Scores by true class", score_name, "share of the class", series, histogram=True, log_x=bool(least)
        )


def _thin(curve: Array) -> Array:
    thinned: Array = curve[np.unique(np.linspace(0, len(curve) - 1, CHART_POINTS).astype(int))]
    return thinned
