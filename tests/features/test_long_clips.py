"""Memory and storage follow the frames that exist."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from heads import danger_loss, danger_targets
from heads.rows.ragged import FREE_PADDING_FRAMES, runs_of_like_length
from heads.rows.sequences import tensor_to_lists
from pipelines.evaluation.driver import evaluate
from pipelines.evaluation.held_out import EvaluateRequest
from pipelines.features.discovery import discover
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import Reader
from pipelines.features.specs import make_spec
from pipelines.training.feature_reads import fetch
from pipelines.training.loop import TrainLoop
from pipelines.training.request import TrainRequest
from pipelines.training.settings import TrainSettings
from tests.support import WIDTH, at, import_, job_for, register, score, write

LENGTHS = np.array([8] * 90 + [4096] + [3, 8] * 50 + [5000])
KEPT = LENGTHS[:-1]


@pytest.fixture
def clips(session):
    rng, edges = np.random.default_rng(0), np.r_[0, LENGTHS.cumsum()].astype(np.int32)
    frames, tta = rng.standard_normal((edges[-1], WIDTH), np.float32), rng.uniform(0, 30, edges[-1]).astype(np.float32)
    nested = {"belief_content": tensor_to_lists(frames), "tta": pa.array(tta)}
    columns = {name: pa.ListArray.from_arrays(edges, values) for name, values in nested.items()}
    write(Path("a.parquet"), {"clip_id": np.arange(len(LENGTHS))} | columns)
    assert import_(session, "danger", "a.parquet", "cache")["rows_rejected"] == 1
    return [torch.from_numpy(values).split(LENGTHS.tolist())[:-1] for values in (frames, tta)]


def test_one_long_clip_costs_the_others_nothing(session, clips):
    assert sum(file.stat().st_size for file in Path("cache").glob("rows-*")) < 1.3 * KEPT.sum() * WIDTH * 4
    version = register(session, "danger")
    head = session.registry.download(version).model.head().requires_grad_(False)
    for data in ("a.parquet", "cache"):
        reader = Reader(make_spec("danger", {"in_dim": WIDTH}), ReadOptions())
        batches = [rows for shard in discover([at(data)]).shards for rows in reader.rows(shard)]
        assert sum(rows.features.numel() for rows in batches) < 2.5 * KEPT.sum() * WIDTH
        score(session, version, data, "out", precision="fp32")
        scores = pq.read_table("out")
        assert scores["clip_id"].to_pylist() == list(range(len(KEPT)))
        assert scores["danger"].to_numpy() == pytest.approx(
            [float(head(clip[None])["clip"]) for clip in clips[0]], abs=1e-5
        )
        assert list(map(len, scores["frame_danger"].to_pylist())) == KEPT.tolist()
    assert evaluate(session, version, EvaluateRequest(at("cache")))["rows_evaluated"] == len(KEPT)


def test_training_pads_little_and_computes_the_loss_of_the_padded_batch(session, clips):
    settings = TrainSettings(lr=0, epochs=1, batch_size=256, val_share=0, test_share=0, precision="fp32")
    request = TrainRequest("model", make_spec("danger", {"hidden": 16, "dropout": 0}), settings, at("cache"))
    job = job_for(session, request, "run")
    loop, frames_computed = TrainLoop(job, torch.device("cpu"), fetch), []
    [learner] = loop.trials[0].learners.values()
    learner.head.frame_proj[0].register_forward_hook(
        lambda _, inputs, __: frames_computed.append(inputs[0].numel() // WIDTH)
    )
    loop.run()
    assert sum(frames_computed) < 2.5 * KEPT.sum()
    frames, tta = (torch.nn.utils.rnn.pad_sequence(list(values), batch_first=True) for values in clips)
    valid = torch.arange(frames.shape[1]) < torch.from_numpy(KEPT)[:, None]
    with torch.no_grad():
        expected = danger_loss(learner.head(job.scaling.apply(frames.float()), valid), danger_targets(tta), valid)[
            "loss"
        ]
    assert loop.state.trials[0].history[0]["train_loss"] == pytest.approx(float(expected), rel=1e-4)


@given(st.lists(st.integers(1, 12) | st.integers(1, 4096), min_size=1, max_size=300))
def test_runs_cover_the_rows_in_order_with_bounded_padding(lengths):
    runs = [lengths[run] for run in runs_of_like_length(np.array(lengths))]
    assert [length for run in runs for length in run] == lengths
    assert all(len(run) * max(run) <= 2 * sum(run) + FREE_PADDING_FRAMES for run in runs)
