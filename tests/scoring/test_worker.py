"""A worker alone, without Ray or MLflow."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch

from heads.compute.precision import Compute
from heads.model import Model
from pipelines import CacheWriter
from pipelines.features.cache import appender, data_file
from pipelines.features.discovery import discover
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import Reader
from pipelines.features.specs import make_spec
from pipelines.quality.linear import LinearModel
from pipelines.scoring import gathering, score_file, worker
from pipelines.scoring.worker import ScoreOptions, ScoreWorker, ShardScorer
from tests.footage import video
from tests.support import WIDTH, as_clips, at, clips, customers, random_weights

SMALL = {"danger": {"hidden": 16, "n_hazards": 3, "max_frames": 7}, "probability": {"mlp_hidden": 8}}


@pytest.fixture
def shards_of(tmp_path, monkeypatch):
    """Several files of several row groups. Clips differ in length, and a third of the long ones will be rejected."""
    monkeypatch.setattr(data_file, "ROW_GROUP_BYTES", 2048)
    monkeypatch.setattr(appender, "FILE_BYTES", 8192)
    monkeypatch.setattr(gathering, "GPU_BATCH_BYTES", 5000)

    def make(head):
        with CacheWriter(tmp_path / "cache", head) as writer:
            for first in range(0, 600, 20):
                rows = (clips if head == "danger" else customers)(20, seed=first, first=first)
                if head == "danger" and first % 60 == 0:
                    rows |= {name: rows[name][:, :5] for name in ("belief_content", "valid_frames", "tta")}
                writer.write(**rows)
        if head == "danger":
            with CacheWriter(tmp_path / "windows", head, window=5, stride=2) as writer:
                for seed in range(20):
                    writer.write(**video(f"v{seed}", 3 + 2 * seed, seed))
        return discover([at(tmp_path)]).shards

    return make


def test_gathering_keeps_every_row_in_its_order_and_its_shard(shards_of, device):
    spec = make_spec("danger", SMALL["danger"]).with_width(WIDTH)
    read = [(shard, rows) for shard in shards_of("danger") for rows in Reader(spec, ReadOptions()).rows(shard)]
    gathered = list(gathering.gathered(read, Compute(device, torch.float32)))

    def contents(batches):
        accepted = [
            (shard, row, features)
            for shard, rows in batches
            for row, features in zip(rows.table.to_pylist(), as_clips(rows).tolist(), strict=True)
        ]
        return accepted, [(shard, rows.rejected) for shard, rows in batches if rows.rejected]

    assert all(contents(read))
    assert contents(gathered) == contents(read)
    assert max(len(rows.table) for _, rows in gathered) > max(len(rows.table) for _, rows in read)


@pytest.mark.gpu
@pytest.mark.parametrize("small_bytes", [0, worker.SMALL_BYTES])
@pytest.mark.parametrize(("head", "classes"), [("danger", 2), ("probability", 3)])
def test_threads_that_share_a_gpu_save_what_a_cpu_does(shards_of, tmp_path, monkeypatch, head, classes, small_bytes):
    monkeypatch.setattr(worker, "SMALL_BYTES", small_bytes)
    shards, spec = shards_of(head), make_spec(head, SMALL[head]).with_width(WIDTH)
    model = Model(spec, random_weights(head, **SMALL[head]), centre=torch.randn(WIDTH))
    linear = LinearModel(torch.randn(WIDTH), torch.randn(classes, WIDTH), torch.randn(classes))
    options, tasks = ScoreOptions("fp32", summary=head == "danger", linear=linear), [shards[::2], shards[1::2]]

    def saved_on(device):
        scorer = ShardScorer(model, "", options, at(tmp_path / device))
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda task: ScoreWorker([scorer]).run(task, torch.device(device)), tasks))
        files = (score_file.read(at(tmp_path / device) / scorer.file_name(task)) for task in tasks)
        return [scores for file in files for scores in file.values()]

    for found, expected in zip(saved_on("cuda"), saved_on("cpu"), strict=True):
        assert (found.content, found.rejected) == (expected.content, expected.rejected)
        assert found.scored.schema == expected.scored.schema
        for ours, theirs in zip(found.scored.columns, expected.scored.columns, strict=True):
            np.testing.assert_allclose(*map(numbers, (ours, theirs)), atol=1e-4)


def numbers(column):
    while pa.types.is_list(column.type):
        column = pa.compute.list_flatten(column)
    values = column.to_numpy()
    return values if values.dtype.kind == "f" else np.array([hash(value) for value in values.tolist()])
