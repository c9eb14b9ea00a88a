"""Whole videos become the windows that a user would have cut."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import riskheads
from pipelines import CacheWriter, DataError, UsageError
from pipelines.features import videos as cutting
from pipelines.features.cache import data_file
from pipelines.features.discovery import discover
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import Reader
from pipelines.features.specs import make_spec
from tests.footage import cut_by_hand, save_npz, video, write_videos
from tests.support import WIDTH, at, clips, random_weights, read, register, score, write

VIDEOS = [video("a", 1), video("b", 23), video("c", 8), video("d", 70)]


@given(
    masks=st.lists(
        st.lists(st.sampled_from([True] * 3 + [False]), min_size=1, max_size=30).filter(any), min_size=1, max_size=4
    ),
    window=st.integers(1, 9),
    stride=st.integers(1, 11),
    batch_values=st.sampled_from([8, 100, 10**6]),
    group_bytes=st.sampled_from([64, 10**6]),
)
def test_any_videos_give_the_windows_cut_by_hand_from_files_and_from_a_cache(
    masks, window, stride, batch_values, group_bytes
):
    videos = [
        video(f"v{seed}", len(mask), seed, 2) | {"valid_frames": np.array(mask)} for seed, mask in enumerate(masks)
    ]
    for one in videos:
        one["belief_content"][~one["valid_frames"]] = np.nan
    assume(all(cut_by_hand([one], window, stride) for one in videos))
    expected = cut_by_hand(videos, window, stride)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(cutting, "BATCH_VALUES", batch_values)
        patch.setattr(data_file, "ROW_GROUP_BYTES", group_bytes)
        with CacheWriter(f"{folder}/cache", "danger", window=window, stride=stride) as writer:
            writer.write(**videos[0])
            writer.write(**{name: [one[name] for one in videos[1:]] for name in videos[0]})
        for data in (write_videos(f"{folder}/a.parquet", videos), save_npz(f"{folder}/npz", videos), f"{folder}/cache"):
            table, features, rejected = read("danger", data, window=window, stride=stride)
            assert not rejected
            for name in ("clip_id", "video_id", "valid_frames"):
                assert table[name].to_pylist() == expected[name]
            assert features.tolist() == expected["belief_content"]
            times = np.where(expected["valid_frames"], expected["frame_time"], np.nan)
            np.testing.assert_array_equal(np.array(table["frame_time"].to_pylist(), float), times)


@pytest.mark.parametrize("positions", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_windows_score_as_the_same_clips_do(session, monkeypatch, positions, precision):
    monkeypatch.setattr("heads.compute.precision.has_bf16", lambda device: True)
    weights = random_weights("danger", n_hazards=3, positions=positions)
    if positions:
        weights["pma.positions"].normal_(0, 0.05)
    model = register(session, "danger", weights, window=8, stride=3)
    write(Path("clips.parquet"), cut_by_hand(VIDEOS, 8, 3))
    score(session, model, "clips.parquet", "expected", precision="fp32", summary=True)
    expected = pq.read_table("expected")
    assert expected.column_names[:4] == ["clip_id", "video_id", "time", "danger"]
    riskheads.import_features("danger", save_npz("npz", VIDEOS), to="cache", window=8, stride=3)
    for data in (write_videos("videos.parquet", VIDEOS), "npz", "cache"):
        score(session, model, data, "found", precision=precision, summary=True)
        found = pq.read_table("found")
        assert found.column_names == ["clip_id", "video_id", "frame", *expected.column_names[2:]]
        assert found.select(["clip_id", "video_id", "time"]) == expected.select(["clip_id", "video_id", "time"])
        assert found["frame"].to_numpy() / 10 == pytest.approx(found["time"].to_numpy())
        for name in ("danger", "frame_danger", "hazard_probabilities"):
            ours, theirs = (np.array(table[name].to_pylist(), float) for table in (found, expected))
            np.testing.assert_allclose(ours, theirs, atol=1e-5 if precision == "fp32" else 0.02)


def test_a_frame_is_stored_once_and_a_long_video_comes_in_bounded_batches(session, monkeypatch):
    monkeypatch.setattr(cutting, "BATCH_VALUES", 1000 * WIDTH)
    save_npz("npz", [video("long", 20_000)])
    assert riskheads.import_features("danger", "npz", to="cache", window=8, stride=2).rows_imported == 10_000
    assert sum(shard.size for shard in discover([at("cache")]).shards) < 1.01 * 20_000 * WIDTH * 4
    reader = Reader(make_spec("danger", {"window": 8, "stride": 2}).with_width(WIDTH), ReadOptions())
    assert max(len(rows.features) for rows in reader.rows(*discover([at("npz")]).shards)) <= 1008


def test_a_large_file_of_videos_is_shared_among_workers(session, monkeypatch):
    monkeypatch.setattr("pipelines.features.discovery.SHARD_BYTES", 100)
    write_videos("videos.parquet", VIDEOS, row_group_size=1)
    assert score(session, register(session, "danger", window=8), "videos.parquet", "out").rows_scored == 102


def test_a_cache_and_a_model_remember_how_to_cut(session):
    riskheads.import_features("danger", save_npz("npz", VIDEOS[:2]), to="cache", window=4, stride=2)
    again = riskheads.import_features("danger", save_npz("npz", VIDEOS[2:3]), to="cache")
    assert (again.sources_unchanged, again.rows_imported) == (2, 4)
    with CacheWriter("cache", "danger") as writer:
        writer.write(**VIDEOS[3])
    assert [riskheads.inspect("cache")[key] for key in ("window", "stride", "rows")] == [4, 2, 52]
    model = str(register(session, "danger", window=4, stride=5))
    rows = [
        riskheads.score(model, data, to="out", **options).rows_in
        for data, options in (("cache", {}), ("npz", {}), ("npz", {"stride": 1}))
    ]
    assert rows == [52, 8, 32]
    with pytest.raises(DataError, match="has stride of 2; expected 3"):
        riskheads.score(model, "cache", to="out", stride=3)
    with pytest.raises(UsageError, match="npz can't be cut into windows of 8 frames: the model's are 4"):
        riskheads.score(model, "npz", to="out", window=8)
    with pytest.raises(DataError, match="has window of 4; expected 8"):
        riskheads.score(str(register(session, "danger", window=8)), "cache", to="out")


def test_clips_stay_clips_unless_they_are_said_to_be_videos(session):
    write(Path("clips.parquet"), {name: clips(3)[name] for name in ("clip_id", "belief_content")})
    model = str(register(session, "danger", window=8))
    assert riskheads.score(model, "clips.parquet", to="out").rows_in == 3
    with pytest.raises(UsageError, match="its rows are clips"):
        riskheads.score(model, "clips.parquet", to="out", window=8)
    as_videos = {"window": 8, "fps": 4, "column": {"video_id": "clip_id"}}
    riskheads.import_features("danger", "clips.parquet", to="cache", **as_videos)
    for data in ("clips.parquet", "cache"):
        riskheads.score(model, data, to="out", **as_videos)
        last = pq.read_table("out").select(["clip_id", "video_id", "time"]).to_pylist()[-1]
        assert last == {"clip_id": "clip-000002-00007", "video_id": "clip-000002", "time": 1.75}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"frame_time": np.r_[0:10, 0:13] / 10}, "frame_time goes backwards"),
        ({"frame_time": np.zeros(23)}, "frame_time never advances"),
        ({"frame_time": np.r_[np.nan, 1:23]}, "frame_time is missing for a valid frame"),
        ({"frame_time": np.arange(22.0)}, "wrong shape: frame_time does not have one value for each frame"),
        ({"belief_content": np.zeros((0, WIDTH)), "frame_time": np.zeros(0)}, "wrong shape: belief_content is empty"),
        ({"belief_content": np.zeros((23, 3))}, "wrong shape: belief_content is empty, cut short or not 16 wide"),
    ],
)
def test_a_faulty_video_is_named_with_the_cause_and_spoils_no_other(session, fault, cause):
    videos = [VIDEOS[0], VIDEOS[1] | fault, *VIDEOS[2:]]
    with pytest.raises(DataError, match=f"video b: {cause}"):
        riskheads.import_features("danger", write_videos("in.parquet", videos), to="cache", window=8, max_rejects=0)
    riskheads.import_features("danger", "in.parquet", to="cache", window=8, max_rejects=0.5)
    sound = cut_by_hand([VIDEOS[0], *VIDEOS[2:]], 8, 1)
    assert read("danger", "cache")[1].tolist() == sound["belief_content"]
    with CacheWriter("written", "danger", window=8) as writer:
        writer.write(**VIDEOS[0])
        with pytest.raises(DataError, match=r"video b: |3 wide"):
            writer.write(**videos[1])
    assert len(read("danger", "written")[0]) == 1


def test_a_bad_frame_costs_only_the_windows_that_hold_it(session):
    spoilt = video("b", 23)
    spoilt["belief_content"][[9, 22], 0] = np.inf
    riskheads.import_features(
        "danger", write_videos("in.parquet", [spoilt, VIDEOS[2]]), to="cache", window=4, max_rejects=1
    )
    table, features, _ = read("danger", "cache")
    assert table["frame"].to_pylist() == [*range(9), *range(13, 22), *range(8)]
    whole = cut_by_hand([spoilt, VIDEOS[2]], 4, 1)
    by_id = dict(zip(whole["clip_id"], whole["belief_content"], strict=True))
    assert features.tolist() == [by_id[clip] for clip in table["clip_id"].to_pylist()]


def test_a_video_that_no_window_sees_is_rejected_and_not_lost(session):
    unseen = video("a", 3) | {"valid_frames": np.array([False, True, False])}
    rejected = read("danger", write_videos("in.parquet", [unseen]), window=8, stride=2)[2]
    assert rejected == {"a-00000": "video a: no window has a valid frame"}


def test_a_video_needs_times_or_a_frame_rate(session):
    Path("in").mkdir()
    torch.save(torch.randn(7, WIDTH), "in/north-17.pt")
    with pytest.raises(DataError, match=r"video north-17 has no frame_time.*--fps"):
        read("danger", "in", window=2)
    assert read("danger", "in", window=2, stride=6, fps=4)[0]["frame_time"].to_pylist() == [[None, 0], [1.25, 1.5]]


def test_other_columns_follow_their_video_or_their_frame(session):
    extras = {"driver": 7, "speed": np.arange(23) * 2, "tta": 2 - np.arange(23) / 10, "frame": "wide"}
    table = read("danger", write_videos("in.parquet", [VIDEOS[1] | extras]), window=2, stride=11)[0]
    assert table.select(["driver", "speed", "frame", "input_frame"]).to_pydict() == {
        "driver": [7] * 3,
        "speed": [0, 22, 44],
        "frame": [0, 11, 22],
        "input_frame": ["wide"] * 3,
    }
    assert table["tta"][1].as_py() == pytest.approx([1, 0.9])


def test_no_long_value_is_repeated_for_each_window(session):
    def with_extras(one, missing):
        numbers = list(range(len(one["frame_time"])))
        extras = {"gps": {"lat": numbers, "unit": "deg"}, "hazard": numbers, "log": "x" * 20 * len(numbers)}
        return one | extras | {"speed": numbers[missing:]}

    file = write_videos("in.parquet", [with_extras(VIDEOS[3], 0), with_extras(VIDEOS[1], 1)])
    table = read("danger", file, window=2, stride=60)[0].select(["gps", "hazard", "speed", "log"])
    assert table.to_pylist()[1:] == [
        {"gps": {"lat": 60, "unit": "deg"}, "hazard": 60, "speed": 60, "log": None},
        {"gps": {"lat": 0, "unit": "deg"}, "hazard": 0, "speed": None, "log": "x" * 460},
    ]


def test_a_video_that_comes_again_shorter_keeps_none_of_its_old_windows(session):
    riskheads.import_features("danger", write_videos("in/old.parquet", VIDEOS[2:]), to="cache", window=4)
    Path("in/old.parquet").unlink()
    riskheads.import_features("danger", write_videos("in/new.parquet", [video("d", 5)]), to="cache")
    assert sorted(read("danger", "cache")[0]["video_id"].to_pylist()) == ["c"] * 8 + ["d"] * 5


def test_a_new_version_cuts_videos_as_the_champion_does_or_is_not_promoted(session):
    of_clips = register(session, "danger", random_weights("danger", 1))
    riskheads.promote(str(register(session, "danger", window=4, stride=2)), force=True)
    heir = register(session, "danger", random_weights("danger", 2))
    assert riskheads.score(str(heir), save_npz("npz", VIDEOS), to="out").rows_in == 52
    with pytest.raises(riskheads.PromotionRefused, match=r"give it head\.window=4"):
        riskheads.promote(str(of_clips), on=write(Path("clips.parquet"), clips()), unseen=True)


def test_a_night_takes_the_stride_of_its_cache_or_else_of_its_champion(session):
    Path("nightly.yaml").write_text("models: [{name: model, sources: npz, cache: cache, to: out}]")
    for day, stride, videos, rows in (("2020-01-01", 2, VIDEOS[:2], 13), ("2020-01-02", 5, VIDEOS[2:], 52)):
        riskheads.promote(str(register(session, "danger", window=4, stride=stride)), force=True)
        save_npz("npz", videos)
        assert riskheads.nightly("nightly.yaml", date=day).models[0].score.rows_in == rows


def test_a_label_table_may_call_videos_as_their_files_or_columns_do(session):
    model = str(register(session, "danger", window=4, stride=10))
    write_videos("in.parquet", [{"clip_id": "d", "belief_content": VIDEOS[3]["belief_content"]}])
    for data, name, options in ((save_npz("npz", VIDEOS), "file", {}), ("in.parquet", "clip_id", {"window": 4})):
        Path("events.csv").write_text(f"{name},time_of_event\nd,5\n")
        judged = riskheads.evaluate(model, data, labels="events.csv", column={"video_id": name}, fps=10, **options)
        assert judged.rows_evaluated == 7


def test_a_writer_takes_each_video_once_and_needs_a_window(tmp_path):
    with pytest.raises(UsageError, match="window="), CacheWriter(tmp_path / "cache", "danger") as writer:
        writer.write(**VIDEOS[1])
    with CacheWriter(tmp_path / "cache", "danger", window=8) as writer:
        writer.write(**VIDEOS[1] | {"frame_time": range(23)})
        with pytest.raises(DataError, match="Video b comes twice"):
            writer.write(**VIDEOS[1])


def test_only_the_danger_head_takes_videos(session):
    with pytest.raises(UsageError, match="takes no videos"):
        riskheads.import_features("probability", save_npz("npz", VIDEOS), to="cache", window=8)
    with pytest.raises(UsageError, match="Give --window too"):
        riskheads.import_features("danger", "npz", to="cache", stride=2)
    with pytest.raises(DataError, match="For whole videos, give --window"):
        riskheads.import_features("danger", write_videos("in.parquet", VIDEOS), to="cache")
