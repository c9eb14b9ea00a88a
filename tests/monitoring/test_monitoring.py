from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn import metrics

import riskheads
from pipelines.evaluation import published
from tests.footage import alerting_model, cut_by_hand, video, write_videos
from tests.nights import champion, day, night_rows, scores_of
from tests.support import clips, command, write


def test_figures_are_scikit_learns_on_the_published_scores_as_labels_arrive(session, team):
    champion(session)
    for number in range(3):
        team.night(number)
    team.label(0), team.label(1, rows=500)
    result = command("monitor", "out", "--labels", "labels")
    nights = result["nights"]
    assert [(one["date"], one["model_version"], one["rows"], one["rows_labelled"]) for one in nights] == [
        (str(day(number)), 1, 2000, labelled) for number, labelled in enumerate([2000, 500, 0])
    ]
    for number, night in enumerate(nights):
        scores = pl.DataFrame(scores_of(number))
        flagged = scores.filter(band="fraud")["score"]
        assert night["bands"] == dict(scores["band"].value_counts().iter_rows())
        expected = [scores["score"].sum(), flagged.mean(), flagged.sum() / scores["score"].sum()]
        assert [night["expected"][name] for name in ("positives", "precision", "recall")] == pytest.approx(
            expected, 1e-5
        )
        if night["rows_labelled"]:
            rows = scores.join(pl.read_parquet(f"labels/{number}.parquet"), "customer_id")
            truth, score, is_flagged = rows["label"] == "fraud", rows["score"], rows["band"] == "fraud"
            ours = [night["metrics"][name] for name in ("auroc", "average_precision", "log_loss", "brier")]
            theirs = (
                metrics.roc_auc_score,
                metrics.average_precision_score,
                metrics.log_loss,
                metrics.brier_score_loss,
            )
            assert ours == pytest.approx([metric(truth, score) for metric in theirs], abs=1e-6)
            assert [night["actual"][name] for name in ("positives", "precision", "recall", "auroc")] == pytest.approx(
                [
                    truth.sum(),
                    metrics.precision_score(truth, is_flagged),
                    metrics.recall_score(truth, is_flagged),
                    ours[0],
                ]
            )
            assert night["details"]["auroc"]["low"] < night["expected"]["auroc"] < night["details"]["auroc"]["high"]
    assert (nights[2]["metrics"], nights[2]["actual"], result["falls"]) == ({}, None, [])
    assert "Nothing needs attention" in Path(result["report"]).read_text()
    assert [file.path for file in session._store.client.list_artifacts(result["run_id"])] == ["monitor.html"]


def test_only_nights_whose_scores_or_labels_changed_are_read_again(session, team, monkeypatch):
    champion(session)
    for number in range(4):
        team.night(number, late=2)
    read, read_scores = [], published.read_scores
    monkeypatch.setattr(
        published, "read_scores", lambda spec, file: read.append(file.parent.name) or read_scores(spec, file)
    )

    def recomputed():
        read.clear()
        result = riskheads.monitor("out", labels="labels")
        assert result.nights_recomputed == len(read)
        return [int(name[-2:]) - 1 for name in read], result

    (_, first), (none, again) = recomputed(), recomputed()
    assert (first.nights_recomputed, none, again.nights) == (4, [], first.nights)
    team.label(2)
    assert recomputed()[0] == [2]
    pl.read_parquet("labels/0.parquet").with_columns(label=pl.col("label").reverse()).write_parquet("labels/0.parquet")
    team.deliver(3, rows=1900), team.run(3)
    changed, result = recomputed()
    assert (changed, result.nights[3].rows, result.nights[0].metrics["auroc"] < 0.6) == ([0, 3], 1900, True)
    for file in Path(".riskheads/scores/fraud/monitored").iterdir():
        file.write_text("damaged")
    assert recomputed()[1].nights == result.nights


@pytest.mark.parametrize(
    ("truth", "words"),
    [
        (lambda logit: 0.3 * logit - 1, "AUROC 0.6"),
        (lambda logit: logit + 1.3, "where the scores expected"),
        (lambda logit: logit - 99, ": 0 positives, where"),
    ],
)
def test_a_night_flags_a_real_fall_and_no_other(session, team, truth, words):
    champion(session)
    assert [team.night(number, "labels: labels", late=1).monitor.falls for number in range(5)] == [[]] * 5
    team.night(5, "labels: labels", late=1, truth=truth)
    team.deliver(6), team.label(5)
    result = team.run(6, "labels: labels")
    [fall] = result.models[0].monitor.falls
    assert (fall.startswith(str(day(5))), words in fall) == (True, True)
    for text in (str(result), *(Path(page).read_text() for page in (result.summary, result.models[0].monitor.report))):
        assert f"Quality fell on {day(5)}" in text


def test_the_first_few_labels_of_a_night_are_no_fall(session, team):
    champion(session)
    for number in range(4):
        team.night(number, late=0)
    labels = pl.read_parquet("labels/3.parquet")
    pl.concat([labels.filter(label="fraud"), labels.filter(label="ok").head(100)]).write_parquet("labels/3.parquet")
    assert riskheads.monitor("out", labels="labels").falls == []


def test_bad_labels_fail_the_night_but_hold_back_no_scores(session, team):
    champion(session)
    Path("labels/a.csv").write_text("who,what\n1,2\n")
    with pytest.raises(riskheads.DataError, match="needs a column of ids"):
        team.night(0, "labels: labels")
    assert len(scores_of(0)) == 2000


def test_a_blocked_night_is_at_the_top_of_the_page(session, team):
    champion(session)
    team.night(0)
    with pytest.raises(riskheads.DataError) as failure:
        team.night(1, "labels: labels, on_drift: block", rows=20)
    assert f"Nothing was published for {day(1)}" in Path(failure.value.result.models[0].monitor.report).read_text()


def test_rows_that_the_model_was_trained_on_are_counted_and_said(session, team):
    champion(session, trained_on=team.deliver(0))
    team.run(0), team.label(0)
    result = riskheads.monitor("out", labels="labels")
    assert (result.nights[0].rows_seen, "flatters" in Path(result.report).read_text()) == (2000, True)


def test_undated_scores_are_as_of_their_night(session, team):
    champion(session)
    features, labels = night_rows(0)
    write(Path(f"in/{day(0)}/part.parquet"), {name: features[name] for name in ("customer_id", "pooled")})
    write(Path("labels/0.parquet"), labels)
    write(Path("labels/1.parquet"), labels | {"as_of": [day(1)] * 2000, "label": ["ok"] * 2000})
    [night] = team.run(0, "labels: labels").models[0].monitor.nights
    assert night.actual.positives == (labels["label"] == "fraud").sum()


def test_the_folder_must_be_one_outputs(session, team):
    champion(session)
    team.night(0)
    Path("other.yaml").write_text("models: [{name: fraud, data: in, to: 'out/other/{date}', labels: labels}]")
    assert len(riskheads.nightly("other.yaml").models[0].monitor.nights) == 1
    with pytest.raises(riskheads.UsageError, match="are of one night"):
        riskheads.monitor("out")
    with pytest.raises(riskheads.UsageError, match="holds no date="):
        riskheads.monitor("in")


@pytest.mark.parametrize(("cut", "keep"), [(False, "[]"), (True, "[]"), (True, "[frame_time]")])
def test_danger_has_evaluates_figures_without_its_features(session, cut, keep):
    riskheads.promote(str(alerting_model(session, stride=3, cooldown=1)), force=True)
    videos = [video(f"v{seed}", 150 + seed, seed) for seed in range(24)]
    write(Path("in.parquet"), cut_by_hand(videos, 4, 3)) if cut else write_videos("in.parquet", videos)
    events = [f"v{seed},{f'{8 + seed / 7},{9 + seed / 7}' if seed % 2 else ','}" for seed in range(24)]
    Path("events.csv").write_text("\n".join(["video_id,time_of_event,end_of_event", *events]))
    Path("nightly.yaml").write_text(
        f"models: [{{name: model, data: in.parquet, to: out, keep: {keep}, labels: events.csv}}]"
    )
    [night] = riskheads.nightly("nightly.yaml").models[0].monitor.nights
    evaluated = riskheads.evaluate("model", "in.parquet", labels="events.csv")
    if cut and keep == "[]":  # only the time of each clip's last frame is known
        assert "frame_time" in night.details["frame_auroc"].undefined
        assert night.metrics["event_recall"] == evaluated.metrics["event_recall"]
        assert night.metrics["auroc"] == pytest.approx(evaluated.metrics["auroc"], abs=0.02)
    else:
        assert night.metrics == pytest.approx(evaluated.metrics, abs=1e-6)
        assert night.details["auroc"].low == pytest.approx(evaluated.details["auroc"].low)


def test_intervals_resample_videos_though_clips_have_no_times(session):
    riskheads.promote(str(alerting_model(session, window=None)), force=True)
    rows = clips(200)
    write(Path("in.parquet"), {name: values for name, values in rows.items() if name != "tta"})
    write(Path("labels.parquet"), {"clip_id": rows["clip_id"], "tta": np.where(np.isinf(rows["tta"]), 99, rows["tta"])})
    Path("nightly.yaml").write_text("models: [{name: model, data: in.parquet, to: out, labels: labels.parquet}]")
    [night] = riskheads.nightly("nightly.yaml").models[0].monitor.nights
    assert night.details == riskheads.evaluate("model", "in.parquet", labels="labels.parquet").details


def test_a_growing_caches_old_rows_hide_no_fall(session, team):
    champion(session)
    for number, rows in enumerate([20_000, 1000, 1000, 1000]):
        team.deliver(number, rows=rows, truth=lambda logit, last=number == 3: 0 * logit - 1.5 if last else logit)
        team.label(number), team.run(number, source="sources: in, cache: cache")
    result = riskheads.monitor("out", labels="labels")
    assert (result.nights[-1].rows, result.nights[-1].new_rows.rows) == (23_000, 1000)
    assert [fall.partition(" 0.")[0] for fall in result.falls] == [f"{day(3)}: among the new rows, AUROC"]


def test_the_nights_of_a_deleted_version_are_still_shown(session, team):
    champion(session), team.night(0, late=0)
    champion(session, slope=2), team.night(1, late=0)
    session._store.client.delete_model_version("fraud", "1")
    nights = riskheads.monitor("out", labels="labels").nights
    assert [(night.model_version, night.rows_labelled) for night in nights] == [(1, 2000), (2, 2000)]
