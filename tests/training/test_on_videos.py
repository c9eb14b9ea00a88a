"""Training on windows that are drawn from stored frames. The loop runs here, without Ray."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import roc_auc_score

import riskheads
from heads import DangerHead
from pipelines.features.cache import data_file
from pipelines.features.specs import make_spec
from pipelines.keys.row_keys import group_hashes
from pipelines.session import Session
from pipelines.training.feature_reads import fetch
from pipelines.training.loop import TrainLoop
from pipelines.training.request import TrainRequest
from pipelines.training.settings import TrainSettings
from tests.footage import cut_by_hand, save_npz, video, write_videos
from tests.support import WIDTH, at, job_for, write

SMALL = {"head.hidden": 16, "train.lr": 3e-3, "train.epochs": 8}


def crashes(count, first=0, frames=120):
    """The first feature is high from 2 s before the event until its end, 1 s later. Every other video is calm."""
    videos, events = [], {}
    for number in range(first, first + count):
        videos.append(one := video(f"v{number}", frames + number % 5, number))
        events[one["video_id"]] = start = 2.0 + number * 7 % 9 if number % 2 else None
        if start:
            one["belief_content"][np.abs(one["frame_time"] - start + 0.5) <= 1.5, 0] += 5
    return videos, events


@pytest.mark.parametrize("memory_gb", [None, 1e-5])
@pytest.mark.parametrize(("window", "stride"), [(8, 3), (2, 5)])
def test_each_batch_holds_the_frames_of_the_same_clips(tmp_path, monkeypatch, device, memory_gb, window, stride):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(data_file, "ROW_GROUP_BYTES", 8192)
    monkeypatch.setattr("pipelines.features.videos.BATCH_VALUES", 50 * WIDTH)
    videos = [video(f"v{seed}", 5 + 9 * seed, seed) for seed in range(12)]
    for one in videos:
        one["danger"] = np.random.default_rng(0).random(len(one["frame_time"]))
    clips = cut_by_hand(videos, window, stride)
    every_clip = np.array(clips["belief_content"], np.float32)
    spec = make_spec("danger", {"hidden": 16, "window": window, "stride": stride})
    settings = TrainSettings(precision="fp32", epochs=1, memory_gb=memory_gb, val_share=0.3, test_share=0)
    jobs = [
        job_for(Session(at(".riskheads")), TrainRequest(name, spec, settings, at(data)), name)
        for name, data in (("w", write_videos("w.parquet", videos)), ("c", write(Path("c.parquet"), clips)))
    ]
    windows, as_clips = jobs
    torch.testing.assert_close(vars(windows.scaling), vars(as_clips.scaling))
    assert windows.feature_values < (0.5 if window > stride else 1) * as_clips.feature_values
    in_training = np.isin(np.array(clips["video_id"]), names_of(windows.train, videos))
    expected, checked = windows.scaling.apply(torch.from_numpy(every_clip[in_training])), []
    loop = TrainLoop(windows, device, fetch)

    def check(batch, counts, *_):
        for rows in batch:
            real = torch.from_numpy(rows.rows >= 0)
            valid = rows.targets["valid_frames"].cpu()[real]
            torch.testing.assert_close(rows.features.cpu()[real][valid], expected[rows.rows[real.numpy()]][valid])
            assert rows.features.isfinite().all()
            checked.extend(rows.rows[real.numpy()])
        return counts

    for learner in loop.trials[0].learners.values():
        learner.step = check
    loop.run()
    assert set(checked) == set(range(in_training.sum()))
    assert (loop.state.chunks > 1) == bool(memory_gb)


def names_of(split, videos):
    names = pa.table({"video_id": [one["video_id"] for one in videos]})
    return names["video_id"].filter(np.isin(group_hashes(make_spec("danger", {}), names), split.groups)).to_pylist()


@pytest.mark.usefixtures("session", "training_without_ray")
def test_from_files_and_events_to_alerts_and_a_report():
    (videos, events), (held_out, more) = crashes(60), crashes(24, first=60)
    rows = [f"{name},{start or ''},{start + 1 if start else ''}" for name, start in (events | more).items()]
    Path("events.csv").write_text("\n".join(["id,time_of_event,end_of_event", *rows]))
    options = {"name": "model", "labels": "events.csv", "settings": SMALL | {"head.alert_false_alarms": 0.02}}
    model = riskheads.train("danger", save_npz("train", videos), window=8, stride=2, **options).model
    judged = riskheads.evaluate(model, save_npz("test", held_out), labels="events.csv")
    assert (judged.metrics["event_recall"], judged.metrics["lead_time"] > 1) == (1, True)
    assert judged.baselines.position.auroc < 0.7 < 0.95 < judged.metrics["auroc_before_event"]
    report = Path(judged.report).read_text()
    assert "position in the video" in report
    assert "Events caught against false alerts" in report
    assert riskheads.promote(model, on="test", labels="events.csv").promoted
    alerts = pq.read_table(riskheads.score("model", "test", to="scores", alerts="alerts").alerts).to_pylist()
    for name, start in more.items():
        assert not start or any(one["video_id"] == name and one["start"] < start <= one["end"] for one in alerts)

    other = riskheads.train("danger", "train", window=8, stride=5, **options).model
    with pytest.raises(riskheads.PromotionRefused, match="better in"):
        riskheads.promote(other, on="test", labels="events.csv", confidence=0.999, metric="event_recall")
    longer = riskheads.train("danger", "train", window=9, stride=20, **options | {"settings": SMALL}).model
    with pytest.raises(riskheads.PromotionRefused, match="its windows are 9 frames and the champion's 8"):
        riskheads.promote(longer, on="test", labels="events.csv")


@pytest.mark.usefixtures("session", "training_without_ray")
def test_one_number_for_each_video_teaches_where_its_danger_is():
    (videos, events), (held_out, more) = crashes(80), crashes(24, first=80)
    rows = [f"{name},{int(bool(start))}" for name, start in (events | more).items()]
    Path("labels.csv").write_text("\n".join(["video_id,danger", *rows]))
    options = {"name": "model", "labels": "labels.csv", "window": 4, "stride": 3}
    model = riskheads.train("danger", save_npz("train", videos), settings=SMALL, **options).model
    riskheads.score(model, save_npz("test", held_out), to="scores")
    scores = pq.read_table("scores").to_pandas()
    away = (scores.time - scores.video_id.map(more).astype(float) + 0.5).abs()
    assert scores.danger[away < 1].mean() > 0.8
    assert scores.danger[away > 2.5].mean() < 0.2  # in the dangerous videos too
    peaks = scores.groupby("video_id").danger.max()
    judged = riskheads.evaluate(model, "test", labels="labels.csv", by="video_id")
    assert judged.metrics["auroc"] == roc_auc_score([bool(more[name]) for name in peaks.index], peaks) > 0.95
    assert (judged.baselines.rows, judged.rows_evaluated, judged.metrics["frame_auroc"]) == (24, len(scores), None)
    Path("labels.csv").write_text("\n".join(["video_id,danger", *(f"{name},1" for name in events)]))
    with pytest.raises(riskheads.DataError, match="every video is labelled dangerous"):
        riskheads.train("danger", "train", **options)


def test_without_positions_the_order_of_frames_changes_nothing():
    head, frames = DangerHead(WIDTH, 16).eval(), torch.randn(5, 8, WIDTH)
    torch.testing.assert_close(head(frames)["clip"], head(frames.flip(1))["clip"])


@pytest.mark.usefixtures("session", "training_without_ray")
@pytest.mark.parametrize(("positions", "least", "most"), [(False, 0.45, 0.55), (True, 0.98, 1)])
def test_positions_tell_approaching_from_receding(positions, least, most):
    def both_ways(seed):
        approaching = np.random.default_rng(seed).standard_normal((300, 8, WIDTH), np.float32)
        approaching[..., 0] += np.linspace(-2, 2, 8)
        features, ids = np.concatenate([approaching, approaching[:, ::-1]]), seed * 600 + np.arange(600)
        rows = {"clip_id": ids, "belief_content": features, "danger": np.repeat([1.0, 0.0], 300)}
        return write(Path(f"{seed}.parquet"), rows)

    settings = {"head.hidden": 32, "head.positions": positions, "train.epochs": 15}
    model = riskheads.train("danger", both_ways(0), name="model", settings=settings).model
    assert least <= riskheads.evaluate(model, both_ways(1)).metrics["auroc"] <= most
    if positions:
        assert riskheads.export(model, to="model.onnx").max_error < 1e-5
        weights = riskheads.export(model, to="model.safetensors").file
        assert riskheads.register("danger", weights, name="again").options["positions"]
