"""Ordinary steps on a cache of windows. After each, scores and alerts are those of the videos in a dictionary."""

from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

import riskheads
from pipelines import CacheWriter
from pipelines.features import videos as cutting
from tests.footage import alerting_model, alerts_by_hand, cut_by_hand, published_alerts, video, write_videos
from tests.mishaps import interrupted_at
from tests.support import WIDTH, as_table

WINDOW, STRIDE = 4, 3
picks, lengths = st.integers(0, 7), st.integers(1, 40)


class Fleet(RuleBasedStateMachine):
    def __init__(self, model, folder):
        super().__init__()
        self.name, self.model, self.folder, self.numbers = model, riskheads.load(model), folder, count()
        self.files = {}  # path to the names of its videos
        self.clips, self.sources = {}, {}  # by id
        self.forgotten = set()

    def take_in(self, videos, source):
        for clip in as_table(cut_by_hand(videos, WINDOW, STRIDE)).to_pylist():
            if clip["video_id"] not in self.forgotten:
                self.clips[clip["clip_id"]], self.sources[clip["clip_id"]] = clip, source

    def drop(self, source):
        self.clips = {key: clip for key, clip in self.clips.items() if self.sources[key] != source}

    def deliver(self, frames_by_name, path=None):
        videos = [video(name, frames, next(self.numbers)) for name, frames in frames_by_name.items()]
        path = write_videos(path or self.folder / f"in/{next(self.numbers)}.parquet", videos)
        self.files[path] = list(frames_by_name)
        self.take_in(videos, path)

    def bring_in(self, **options):
        riskheads.import_features("danger", self.folder / "in", to=self.folder / "cache", **options)

    def file(self, pick):
        return list(self.files)[pick % len(self.files)]

    def publish(self):
        places = {"to": self.folder / "scores", "alerts": self.folder / "alerts"}
        riskheads.score(self.name, self.folder / "cache", precision="fp32", **places)

    @initialize()
    def first_night(self):
        self.deliver({"first": 30, "second": 11})
        self.bring_in(window=WINDOW, stride=STRIDE)

    @rule(sizes=st.lists(lengths, min_size=1, max_size=3), interrupted=st.none() | st.integers(1, 5))
    def new_videos(self, sizes, interrupted):
        self.deliver({f"v{next(self.numbers)}": frames for frames in sizes})
        if interrupted:
            with interrupted_at(interrupted):
                self.bring_in()
        self.bring_in()

    @rule(pick=picks, frames=lengths)
    def correct_a_file(self, pick, frames):
        path = self.file(pick)
        self.drop(path)
        self.deliver(dict.fromkeys(self.files[path], frames), path)
        self.bring_in()

    @rule(pick=picks, frames=lengths)
    def delete_a_file_and_send_one_video_again(self, pick, frames):
        """The deleted file's other videos stay, and are rewritten."""
        path = self.file(pick)
        path.unlink()
        name = self.files.pop(path)[0]
        self.clips = {key: clip for key, clip in self.clips.items() if clip["video_id"] != name}
        self.deliver({name: frames})
        self.bring_in()

    @rule(source=st.sampled_from("ab"), frames=lengths)
    def write_a_video(self, source, frames):
        one = video(source, frames, next(self.numbers))
        with CacheWriter(self.folder / "cache", "danger", source=source) as writer:
            writer.write(**one)
        self.drop(source)
        self.take_in([one], source)

    @precondition(lambda self: len(self.files) > 1 and len({self.sources[key] for key in self.clips}) > 1)
    @rule(pick=picks)
    def forget_a_file(self, pick):
        path = self.file(pick)
        riskheads.forget(self.folder / "cache", source=path)
        path.unlink()
        del self.files[path]
        self.drop(path)

    @rule(pick=picks)
    def forget_a_video(self, pick):
        """Its file may be corrected or sent again later."""
        names = sorted({clip["video_id"] for clip in self.clips.values()})
        if len({self.sources[key] for key in self.clips}) < 3:
            return
        (ids := self.folder / "ids.csv").write_text(f"video_id\n{(name := names[pick % len(names)])}\n")
        riskheads.forget(self.folder / "cache", ids=ids, scores=[self.folder / "scores", self.folder / "alerts"])
        self.forgotten.add(name)
        self.clips = {key: clip for key, clip in self.clips.items() if clip["video_id"] != name}
        assert sorted(pq.read_table(self.folder / "scores")["clip_id"].to_pylist()) == sorted(self.clips)

    @rule(write=st.integers(1, 8))
    def interrupt_publishing(self, write):
        with interrupted_at(write):
            self.publish()

    @invariant()
    def scores_and_alerts_are_those_of_the_clips(self):
        self.publish()
        found = pq.read_table(self.folder / "scores").sort_by("clip_id")
        expected = self.model.predict(pa.Table.from_pylist(list(self.clips.values()))).sort_by("clip_id")
        assert found["clip_id"].to_pylist() == expected["clip_id"].to_pylist()
        assert found["danger"].to_numpy() == pytest.approx(expected["danger"].to_numpy(), abs=1e-5)
        assert published_alerts(self.folder / "alerts") == alerts_by_hand(found, 1)


def test_any_sequence_of_ordinary_steps_publishes_the_right_windows_and_alerts(session, tmp_path, monkeypatch):
    monkeypatch.setattr(cutting, "BATCH_VALUES", 16 * WIDTH)
    model, folders = str(alerting_model(session, cooldown=1)), count()
    budget = settings(max_examples=max(1, settings().max_examples // 10), stateful_step_count=12)
    run_machine(lambda: Fleet(model, Path(tmp_path, str(next(folders)))), settings=budget)
