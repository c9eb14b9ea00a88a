"""Events that end, several in a video, and one number for a clip or a video."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from heads.danger.loss import CALM_TARGET
from heads.rows import Problems
from pipelines import DataError
from pipelines.features.read_options import ReadOptions
from pipelines.features.specs import make_spec
from pipelines.labels.label_table import LabelTable
from pipelines.labels.labelled import label_rows
from tests.footage import video, write_videos
from tests.support import as_table, at, read

SPEC = make_spec("danger", {"n_hazards": 3})
VIDEOS = [video("a", 400), video("b", 400)]


def labelled(tmp_path, csv=None, videos=VIDEOS):
    """A window a second, of one frame."""
    table = read("danger", write_videos(tmp_path / "in.parquet", videos), window=1, stride=10)[0]
    labels = None
    if csv:
        Path(tmp_path, "labels.csv").write_text(csv)
        labels = LabelTable(at(tmp_path / "labels.csv"), SPEC, ReadOptions())
    return label_rows(SPEC, [("in", table)], labels).targets


def test_windows_are_dangerous_from_before_each_event_until_its_end(tmp_path):
    targets = labelled(tmp_path, "id,time_of_event,end_of_event,hazard\na,30,,2\nb,,,\na,10,13,1\n")
    assert np.flatnonzero(targets["clip_danger"] >= 0.5).tolist() == [*range(8, 14), *range(28, 40)]
    assert (targets["clip_danger"][[*range(14, 25), *range(40, 80)]] == np.float32(CALM_TARGET)).all()
    assert targets["hazard"][[9, 15, 29, 50]].tolist() == [1, 1, 2, -1]
    assert targets["to_event"][[9, 15, 29, 50]].tolist() == [1, -5, 1, np.inf]


@given(st.lists(st.tuples(st.integers(0, 45), st.none() | st.integers(0, 9)), min_size=1, max_size=5))
def test_any_events_in_any_order_give_the_times_that_a_loop_finds(events):
    events = [(start, np.inf if lasting is None else start + lasting) for start, lasting in events]
    rows = [f"a,{start},{'' if end == np.inf else end}" for start, end in events]
    with tempfile.TemporaryDirectory() as folder:
        targets = labelled(Path(folder), "\n".join(["id,time_of_event,end_of_event", *rows]), VIDEOS[:1])
    for now in range(40):
        assert targets["last_tta"][now] == min((start - now for start, end in events if now <= end), default=np.inf)
        assert targets["since_event"][now] == min((now - end for _, end in events if now > end), default=np.inf)
        assert abs(targets["to_event"][now]) == min(abs(start - now) for start, _ in events)


def test_events_may_stand_beside_the_features(tmp_path):
    events = [{"time_of_event": [10, 30], "end_of_event": [13, 31]}, {"time_of_event": [], "end_of_event": []}]
    beside = labelled(tmp_path, videos=[one | some for one, some in zip(VIDEOS, events, strict=True)])
    apart = labelled(tmp_path, "video_id;time_of_event;end_of_event\na;10;13\na;30,0;31\nb;;\n")
    np.testing.assert_equal(beside.arrays, apart.arrays)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("b,10,9", "an event that ends before it starts"),
        ("b,,9", "an end_of_event without a time_of_event"),
        ("b,10,\nb,,", "both an event and an empty time_of_event"),
    ],
)
def test_an_impossible_event_names_its_video(tmp_path, rows, cause):
    with pytest.raises(DataError, match=rf"labels.csv: video b has {cause}"):
        labelled(tmp_path, f"id,time_of_event,end_of_event\na,1,2\n{rows}\n")


@pytest.mark.parametrize("slip", ["A", "a.", "\N{FULLWIDTH LATIN SMALL LETTER A}"])
def test_a_mistyped_id_does_not_lose_one_of_a_videos_events(tmp_path, slip):
    with pytest.raises(DataError, match=f"rows for both a and {slip}, but the data has only a"):
        labelled(tmp_path, f"id,time_of_event\nb,\n{slip},10\na,30\nelsewhere,1\n")


def test_times_that_cannot_be_seconds_are_refused(tmp_path):
    with pytest.raises(DataError, match="every time_of_event is over a minute after"):
        labelled(tmp_path, "id,time_of_event\na,10000\nb,\n")


def test_lists_of_starts_and_ends_must_pair_up(tmp_path):
    videos = [one | {"time_of_event": [1, 5], "end_of_event": [2, 8]} for one in VIDEOS]
    with pytest.raises(DataError, match="video b has more or fewer entries"):
        labelled(tmp_path, videos=[videos[0], videos[1] | {"end_of_event": [6]}])


def test_a_dangerous_video_whose_event_has_no_time_is_not_calm(tmp_path):
    targets = labelled(tmp_path, "id,time_of_event,danger\na,,1\nb,,0\n")
    assert (targets["of_a_video"][[0, -1]].tolist(), targets["clip_danger"][0]) == ([True, False], 1)


def test_a_number_for_a_video_means_the_same_in_a_table_and_beside_the_features(tmp_path):
    beside = labelled(tmp_path, videos=[VIDEOS[0] | {"danger": 1}, VIDEOS[1] | {"danger": 0}])
    np.testing.assert_equal(beside.arrays, labelled(tmp_path, "video_id,danger\na,1\nb,0\n").arrays)
    assert beside["of_a_video"].all()
    assert set(beside["dangerous_by_chance"]) == {0.5}
    with pytest.raises(DataError, match="a has conflicting labels"):
        labelled(tmp_path, "video_id,danger\na,1\na,0\n")


def test_a_number_for_a_clip_asks_it_of_the_highest_valid_frame_alone():
    table = as_table({"valid_frames": np.array([[True, True, False]]), "danger": [0.9]})
    targets = SPEC.labels.targets(table, Problems(1)).as_batch()
    frames, clip = torch.tensor([[-3.0, 1, 5]], requires_grad=True), torch.zeros(1, requires_grad=True)
    logits = {"per_frame_logits": frames, "clip_logit": clip}
    SPEC.task.loss_sums(logits, {name: torch.from_numpy(values) for name, values in targets.items()}).sum().backward()
    assert frames.grad.sign().tolist() == [[0, -1, 0]]
    assert clip.grad.item() == pytest.approx(0.5 - 0.9)
