import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from heads.metrics.bootstrap import MetricOptions, Resamples
from heads.metrics.ranking import Ranking
from heads.probability import metrics
from heads.rows import Problems
from heads.rows.sequences import tensor_to_lists
from pipelines.features.specs import make_spec


@given(st.integers(0, 10_000), st.integers(2, 4))
def test_probability_figures_are_those_of_scikit_learn(seed, count):
    rng = np.random.default_rng(seed)
    chances, labels = rng.dirichlet(np.ones(count), 120).astype(np.float32), np.arange(120) % count
    names = list("abcd"[:count])
    found = metrics.assess(
        chances, chances.argmax(1), labels, names, "b", Resamples(np.arange(120) // 6), MetricOptions(top_k=10)
    )
    value = {name: metric.draws[0] for name, metric in found.metrics.items()}
    assert value["auroc"] == pytest.approx(sk.roc_auc_score(labels == 1, chances[:, 1]))
    assert value["average_precision"] == pytest.approx(sk.average_precision_score(labels == 1, chances[:, 1]))
    assert value["log_loss"] == pytest.approx(sk.log_loss(labels, chances), abs=1e-5)
    assert value["brier"] == pytest.approx(sk.brier_score_loss(labels, chances), abs=1e-5)
    assert value["precision_at_k"] == pytest.approx((labels == 1)[chances[:, 1].argsort()[-10:]].mean())
    assert found.metrics["log_loss"].baseline[0] == pytest.approx(np.log(count))


@given(st.integers(0, 10_000))
def test_each_resample_is_the_weighted_figure_even_with_ties(seed):
    rng = np.random.default_rng(seed)
    scores, positive, resamples = rng.random(80).round(1), np.arange(80) % 2 == 0, Resamples(np.arange(80) // 4)
    ranking, weights = Ranking(scores, positive, resamples), resamples.weights[7][resamples.bucket_of]
    assert ranking.auroc("").draws[7] == pytest.approx(sk.roc_auc_score(positive, scores, sample_weight=weights))
    expected = sk.average_precision_score(positive, scores, sample_weight=weights)
    assert ranking.average_precision("").draws[7] == pytest.approx(expected)


def test_copies_within_a_group_add_no_confidence():
    values = np.random.default_rng(0).normal(size=3000)
    spread = Resamples(np.repeat(np.arange(3000), 5)).mean(np.repeat(values, 5))[1:].std()
    assert spread == pytest.approx(values.std() / 3000**0.5, rel=0.15)


def test_one_class_gives_a_reason_and_no_figure():
    summary = Ranking(np.linspace(0, 1, 9), np.zeros(9, bool), Resamples(np.arange(9))).auroc("AUROC").summary(20)
    assert summary["value"] is None
    assert "0 of 9 are positive" in summary["undefined"]


def test_too_few_groups_give_no_interval():
    summary = Ranking(np.arange(8.0), np.arange(8) > 2, Resamples(np.zeros(8))).auroc("AUROC").summary(1)
    assert (summary["value"], summary["low"], summary["high"]) == (1, None, None)


def anticipation(score_at, frames=8, start=4.0):
    """Figures for 10 videos with an event and 10 without, a clip every half second until after the event."""
    ends = np.arange(start, -1.5, -0.5)
    last = np.concatenate([np.tile(ends, 10), np.full(10 * len(ends), np.inf)])
    tta = last[:, None] + np.arange(frames)[::-1] / 10
    spec, clip = make_spec("danger", {}), np.array([score_at(seconds) for seconds in last], np.float32)
    table = pa.table({"valid_frames": tensor_to_lists(np.ones(tta.shape, bool)), "tta": tensor_to_lists(tta)})
    scores = pa.table({"danger": clip, "frame_danger": tensor_to_lists(np.repeat(clip[:, None], frames, 1))})
    scores = scores.append_column("band", [np.where(clip >= 0.5, "alert", "silent")])
    targets = spec.labels.targets(table, Problems(len(table)))
    found = spec.metrics.assess(scores, targets, Resamples(np.arange(len(last)) // len(ends)), MetricOptions())
    return {name: metric.summary(20)["value"] for name, metric in found.metrics.items()}


@pytest.mark.parametrize(("frames", "start"), [(8, 4.0), (30, 4.0), (8, 2.0)])
def test_lead_time_is_in_true_seconds_whatever_the_length_of_clip_or_video(frames, start):
    found = anticipation(lambda seconds: 0.9 if seconds <= 1.0 else 0.1, frames, start)
    assert (found["lead_time_at_false_alarm_rate"], found["recall"]) == (pytest.approx(1.0), 1.0)
    assert (found["lead_time"], found["event_recall"]) == (pytest.approx(1.0), 1.0)
    assert found["average_precision_1.0s"] == 1.0
    assert found["average_precision_1.5s"] < 0.2


def test_a_constant_score_earns_no_warning():
    found = anticipation(lambda _: 0.9)
    assert (found["recall"], found["lead_time_at_false_alarm_rate"], found["auroc"]) == (0.0, None, 0.5)


def test_seeing_the_crash_is_not_anticipating_it():
    found = anticipation(lambda seconds: 0.9 if seconds <= 0 else 0.1)
    assert (found["recall"], found["lead_time_at_false_alarm_rate"]) == (0.0, None)
    assert (found["lead_time"], found["auroc_before_event"]) == (0, 0.5)
    assert found["average_precision_0.5s"] == pytest.approx(10 / 120)


def test_average_precision_never_exceeds_one():
    found = anticipation(lambda seconds: 1 / (3 + seconds))
    assert all(0.999 < value <= 1 for name, value in found.items() if name.startswith("average_precision"))
