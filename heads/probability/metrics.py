"""Figures for the probability head. The baseline predicts the evaluated rows' own class shares."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heads.metrics.bootstrap import Assessment, Metric, MetricOptions, Resamples
from heads.metrics.ranking import Ranking
from heads.probability.settings import ProbabilityOptions
from heads.rows import Array
from heads.rows.targets import Targets
from heads.spec import BAND, Metrics

CALIBRATION_BINS = 10


class ProbabilityMetrics(Metrics):
    options: ProbabilityOptions

    gate = "log_loss"
    names = (
        "auroc",
        "average_precision",
        "recall_at_5pct_fpr",
        "precision_at_k",
        "log_loss",
        "brier",
        "calibration_error",
        "accuracy",
    )

    def assess(self, scores: pa.Table, targets: Targets, resamples: Resamples, options: MetricOptions) -> Assessment:
        classes = self.options.class_list
        chances = np.stack([scores[f"p_{name}"].to_numpy() for name in classes], axis=1)
        bands = pc.index_in(scores[BAND], pa.array(classes)).to_numpy()
        return assess(chances, bands, targets["label"], classes, self.options.headline_class, resamples, options)


def assess(
    chances: Array,
    bands: Array,
    labels: Array,
    classes: Sequence[str],
    headline: str,
    resamples: Resamples,
    options: MetricOptions,
) -> Assessment:
    from scipy.special import entr  # scoring must not pay for importing these
    from sklearn.metrics import confusion_matrix

    index = classes.index(headline)
    scores = chances[:, index].astype(np.float64)
    positive = labels == index
    ranking = Ranking(scores, positive, resamples)
    ones = np.ones(len(labels))
    rows = resamples.total(ones)
    shares = resamples.histogram(labels, len(classes), ones) / rows[:, None]

    truth = chances[np.arange(len(labels)), labels].clip(min=np.finfo(chances.dtype).eps).astype(np.float64)
    squared_error = (chances.astype(np.float64) ** 2).sum(1) - 2 * truth + 1
    bins = (scores * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)
    miscalibration = np.abs(resamples.histogram(bins, CALIBRATION_BINS, scores - positive)).sum(1) / rows
    # scikit-learn halves the Brier score of two classes, so that it is the familiar binary one.
    brier_scale = 0.5 if len(classes) == 2 else 1.0
    brier = resamples.mean(squared_error) * brier_scale
    brier_baseline = (1 - (shares**2).sum(1)) * brier_scale

    metrics = {
        "auroc": ranking.auroc(f"AUROC for {headline}"),
        "average_precision": ranking.average_precision(f"Average precision for {headline}"),
        "recall_at_5pct_fpr": ranking.recall_at("Recall at 5% false positives", 0.05),
        "precision_at_k": ranking.precision_in_top(f"Precision in the top {options.top_k}", options.top_k),
        "log_loss": Metric("Log loss", resamples.mean(-np.log(truth)), entr(shares).sum(1), higher_is_better=False),
        "brier": Metric("Brier score", brier, brier_baseline, higher_is_better=False),
        "calibration_error": Metric(f"Calibration error for {headline}", miscalibration, 0.0, higher_is_better=False),
        "accuracy": Metric("Accuracy of the band", resamples.mean(bands == labels), shares.max(1)),
    }
    counts = confusion_matrix(labels, bands, labels=np.arange(len(classes))).tolist()
    confusion = {name: dict(zip(classes, row, strict=True)) for name, row in zip(classes, counts, strict=True)}
    return Assessment(metrics, lambda: ranking.charts("score", ("other classes", headline)), confusion)
