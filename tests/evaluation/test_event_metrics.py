"""Figures at the cut-off that ships, worked out by hand."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

from heads.metrics.bootstrap import MetricOptions, Resamples
from heads.rows import Problems
from pipelines.features.specs import make_spec

SPEC = make_spec("danger", {})
SECONDS = np.arange(100.0)
# Each video's events as (start, end), and its score at some seconds. Everywhere else that is 0.1.
VIDEOS = {
    "early": ([(50, 55)], {47: 0.9, 48: 0.9, 57: 0.9, 80: 0.6, 83: 0.7, 88: 0.95}),
    "late, then missed": ([(20, 22), (70, 72)], {21: 0.8, 69: 0.4}),
    "<missed>": ([(90, None)], {10: 0.55}),
}


def scored(videos):
    rows = [
        {
            "video_id": name,
            "valid_frames": [True],
            "frame_time": [second],
            "time_of_event": [start for start, _ in events],
            "end_of_event": [end for _, end in events],
            "score": scores.get(second, 0.1),
        }
        for name, (events, scores) in videos.items()
        for second in SECONDS
    ]
    table = pa.Table.from_pylist(rows).take(np.random.default_rng(0).permutation(len(rows)))
    danger, targets = table["score"].to_numpy(), SPEC.labels.targets(table, Problems(len(table)))
    bands = np.where(danger >= 0.5, "alert", "silent")
    scores = {"danger": danger, "frame_danger": danger[:, None].tolist(), "band": bands, "video_id": table["video_id"]}
    groups = np.unique(table["video_id"].to_numpy(), return_inverse=True)[1]
    return pa.table(scores), targets, groups


@pytest.fixture(scope="module")
def assessed():
    scores, targets, groups = scored(VIDEOS)
    return (
        SPEC.metrics.assess(scores, targets, Resamples(groups), MetricOptions()),
        scores["danger"].to_numpy(),
        targets,
    )


def figures_of(scores, targets, groups):
    metrics = SPEC.metrics.assess(scores, targets, Resamples(groups), MetricOptions()).metrics
    return [metrics[name].summary(0)["value"] for name in ("event_recall", "lead_time", "false_alerts_per_hour")]


def test_one_alert_catches_two_events_that_are_close():
    assert figures_of(*scored({"a": ([(10, 10.5), (12, 13)], {9: 0.9})})) == [1, 2, 0]


def test_a_slice_through_an_alert_invents_no_miss_and_no_false_alert():
    scores, targets, groups = scored({"a": ([(10, 11)], dict.fromkeys([9, *range(13, 30)], 0.9))})
    scores = SPEC.metrics.in_context(scores, targets, groups)
    before, after = (np.flatnonzero(rows) for rows in (targets["time"] < 20, targets["time"] >= 20))
    found = [figures_of(scores.take(rows), targets.take(rows), groups[rows]) for rows in (before, after)]
    assert found == [[1, 1, 0], [None, None, 0]]


def test_every_video_may_have_a_crash(assessed):
    assessment, danger, targets = assessed
    figures = {name: metric.draws[0] for name, metric in assessment.metrics.items()}
    calm_seconds = (100 - 16) + (100 - 13 - 13) + 85
    assert figures["event_recall"] == 2 / 4
    assert figures["lead_time"] == (3 - 1) / 2
    # At 80 and 83 as one, at 88, and at 10. The one at 57 is too soon after its event to be false.
    assert figures["false_alerts_per_hour"] == pytest.approx(3 / calm_seconds * 3600)
    assert assessment.metrics["false_alerts_per_hour"].title.endswith("from 0:04:03 of calm")
    assert [assessment.metrics[name].summary(99)["low"] for name in ("event_recall", "lead_time")] == [None, None]
    before = (targets["last_tta"] > 0) & (targets["since_event"] > 5)
    assert figures["auroc_before_event"] == roc_auc_score(targets["last_tta"][before] <= 2, danger[before])
    # Against the calm stretches, whose highest score no event beats.
    assert (figures["recall"], figures["average_precision_1.0s"] > 0) == (0, True)


def test_the_charts_name_the_worst_and_trade_recall_for_false_alerts(assessed):
    charts = {chart.title: chart for chart in assessed[0].charts()}
    assert [title for title in charts if title.startswith(("Missed", "False"))] == [
        "Missed: video <missed> at 90.0 s",
        "Missed: video late, then missed at 70.0 s",
        "False alert: video early at 88.0 s",
        "False alert: video early at 83.0 s",
        "False alert: video <missed> at 10.0 s",
    ]
    series = charts["Events caught against false alerts"].series
    (rates, recalls), own = series["any cut-off"], series["its own"]
    assert (np.diff(rates) >= 0).all()
    assert sorted(set(recalls)) == [0, 0.25, 0.5, 0.75, 1]
    assert (own[0].item(), own[1].item()) in zip(rates, recalls, strict=True)
