"""How well scores put positives above negatives. scikit-learn gives the figures, the bootstrap their spread."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from heads.metrics.bootstrap import Chart, Metric, Resamples, ratio
from heads.rows import Array

LEVELS = 512
CHART_POINTS = 400


class Ranking:
    def __init__(self, scores: Array, positive: Array, resamples: Resamples, rows: Array | None = None) -> None:
        """`rows` says which row each score belongs to, when they are not one for one."""
        self.scores, self.positive, self._resamples = scores, positive, resamples
        self._rows = slice(None) if rows is None else rows
        self.undefined = None
        if positive.all() or not positive.any():
            self.undefined = f"needs both classes; {positive.sum()} of {len(positive)} are positive"

    @cached_property
    def _counts(self) -> tuple[Array, Array]:
        """True and false positives at or above each threshold, by resample, from a leading zero.

        Thresholds are thinned to LEVELS quantiles of each class: enough for a spread, at a fixed cost.
        """
        ranks = np.linspace(0, 1, LEVELS)
        by_class = [self.scores[self.positive], self.scores[~self.positive]]
        edges = np.unique([np.quantile(scores, ranks, method="nearest") for scores in by_class])
        level = 1 + len(edges) - np.searchsorted(edges, self.scores, side="right")
        true, false = (
            self._resamples.histogram(level, len(edges) + 1, which, self._rows).cumsum(1)
            for which in (self.positive, ~self.positive)
        )
        return true, false

    @cached_property
    def _roc(self) -> tuple[Array, Array]:
        from sklearn.metrics import roc_curve  # scoring must not pay for importing it

        false_rate, true_rate, _ = roc_curve(self.positive, self.scores, drop_intermediate=False)
        return false_rate, true_rate

    @property
    def _prevalence(self) -> Array:
        return self._resamples.mean(self.positive, self._rows)

    def _metric(
        self, title: str, exact: Callable[[], float], spread: Callable[[Array, Array], Array], baseline: Array | float
    ) -> Metric:
        if self.undefined:
            return Metric(title, undefined=self.undefined)
        draws = spread(*self._counts)
        return Metric(title, (draws - draws[0] + exact()).clip(0, 1), baseline)

    def auroc(self, title: str) -> Metric:
        from sklearn.metrics import auc

        def spread(true: Array, false: Array) -> Array:
            return ratio(np.asarray(np.trapezoid(true, false)), true[:, -1] * false[:, -1])

        return self._metric(title, lambda: auc(*self._roc), spread, 0.5)

    def average_precision(self, title: str) -> Metric:
        from sklearn.metrics import average_precision_score

        def spread(true: Array, false: Array) -> Array:
            precision = true / np.maximum(true + false, 1)
            return ratio((np.diff(true) * precision[:, 1:]).sum(1), true[:, -1])

        def exact() -> float:
            return float(average_precision_score(self.positive, self.scores))

        return self._metric(title, exact, spread, self._prevalence)

    def recall_at(self, title: str, false_rate: float) -> Metric:
        def spread(true: Array, false: Array) -> Array:
            return ratio((true * (false <= false_rate * false[:, -1:])).max(1), true[:, -1])

        return self._metric(title, lambda: self._roc[1][self._roc[0] <= false_rate].max(), spread, false_rate)

    def precision_in_top(self, title: str, k: int) -> Metric:
        """Rows tied at the cut share the places left, so the order of rows doesn't matter."""
        if len(self.scores) < k:
            return Metric(title, undefined=f"there are only {len(self.scores)} rows")
        cut = np.partition(self.scores, -k)[-k]
        above, tied = self.scores > cut, self.scores == cut
        share = above + tied * (k - above.sum()) / tied.sum()
        total = self._resamples.total
        return Metric(
            title, ratio(total(share * self.positive, self._rows), total(share, self._rows)), self._prevalence
        )

    def charts(self, score_name: str, class_names: tuple[str, str]) -> list[Chart]:
        """The PR and ROC curves, the reliability diagram and the score distribution."""
        edges = np.linspace(0, 1, 21)
        shares = {
            name: ((edges[:-1] + edges[1:]) / 2, np.histogram(self.scores[which], edges)[0] / which.sum())
            for name, which in zip(class_names, (~self.positive, self.positive), strict=True)
            if which.any()
        }
        distribution = Chart("Scores by true class", score_name, "share of the class", shares, bars=True)
        if self.undefined:
            return [distribution]
        false_rate, recall = (_thin(axis) for axis in self._roc)
        share, unit = self.positive.mean(), np.array([0.0, 1.0])
        precision = (recall * share)[1:] / (recall * share + false_rate * (1 - share))[1:]
        tenths = np.array_split(np.argsort(self.scores), min(10, len(self.scores)))
        claimed, seen = (np.array([x[rows].mean() for rows in tenths]) for x in (self.scores, self.positive))
        flat, diagonal = ("chance", unit, np.full(2, share)), ("chance", unit, unit)
        return [
            Chart("Precision and recall", "recall", "precision", {"model": (recall[1:], precision)}, flat),
            Chart("ROC", "false-positive rate", "recall", {"model": (false_rate, recall)}, diagonal),
            Chart("Reliability", score_name, "share positive", {"model": (claimed, seen)}, ("ideal", unit, unit)),
            distribution,
        ]


def _thin(curve: Array) -> Array:
    thinned: Array = curve[np.unique(np.linspace(0, len(curve) - 1, CHART_POINTS).astype(int))]
    return thinned
