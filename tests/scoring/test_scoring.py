import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from pipelines.base.errors import DataError, UsageError
from pipelines.features.read_options import ReadOptions
from pipelines.inspection.driver import inspect
from pipelines.scoring import worker
from pipelines.session import Session
from tests.support import at, clips, customers, import_, names_in, random_weights, register, score, write


def counts(result):
    return tuple(result[f"rows_{kind}"] for kind in ("in", "scored", "reused", "rejected"))


@pytest.fixture
def model(session, tmp_path):
    for index in range(3):
        write(tmp_path / f"in/{index}.parquet", clips(40, index, first=40 * index))
    return register(session, "danger", random_weights("danger", n_hazards=3), backbone="dino")


def test_published_scores_are_the_heads_and_every_reader_opens_them(session, model):
    import_(session, "danger", "in", "cache", backbone="dino")
    result = score(session, model, "cache", "my scores", precision="fp32", keep=("video_id",), summary=True)
    scores, rows = pq.read_table("my scores"), clips(40)
    assert counts(result) == (120, 120, 0, 0)
    assert names_in("my scores") == ["scores.parquet"]
    assert len(pd.read_parquet("my scores")) == len(pl.read_parquet("my scores")) == 120
    assert duckdb.sql("select count(distinct clip_id), max(model_version) from 'my scores/*.parquet'").fetchall() == [
        (120, 1)
    ]
    with torch.no_grad():
        out = session.registry.download(model).model.head()(
            torch.tensor(rows["belief_content"]), torch.tensor(rows["valid_frames"])
        )
    expected = {
        "danger": out["clip"],
        "hazard_probabilities": out["hazard_logits"].softmax(1),
        "perception_summary": out["perception_summary"],
    }
    for name, values in expected.items():
        assert np.array(scores[name][:40].to_pylist()) == pytest.approx(values.numpy(), abs=1e-5)
    assert scores["video_id"][:40].to_pylist() == rows["video_id"]
    assert session._store.client.get_run(result["run_id"]).data.metrics["rows_in"] == 120


def test_only_new_work_is_done(session, model, tmp_path):
    assert counts(score(session, model, "in", "out")) == (120, 120, 0, 0)
    shutil.rmtree("out")
    assert counts(score(session, model, "in", "out")) == (120, 0, 120, 0)
    before = pq.read_table("out")

    file, times = Path("in/1.parquet"), Path("in/1.parquet").stat()
    write(file, clips(40, 9, first=40))
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    Path("in/2.parquet").unlink()
    assert counts(score(session, model, "in", "out")) == (80, 40, 40, 0)
    assert pq.read_table("out")[:40] == before[:40]
    assert pq.read_table("out")["danger"][40:] != before["danger"][40:80]

    assert counts(score(session, model, "in", "out", rescore=True))[1] == 80
    assert counts(score(session, model, "in", "out", precision="fp32"))[1] == 80
    assert counts(score(session, register(session, "danger"), "in", "out"))[1] == 80


def test_a_year_of_nights_keeps_few_saved_scores(session, model, tmp_path):
    for night in range(12):
        score(session, model, write(tmp_path / f"{night}.parquet", clips(4, night)), f"out/{night}")
    assert len(names_in(".riskheads/scores/model/files")) == 5


def test_damaged_saved_scores_are_made_again(session, model, tmp_path):
    score(session, model, "in", "out")
    [first] = tmp_path.glob(".riskheads/scores/model/files/*")
    write(tmp_path / "in/3.parquet", clips(4, first=120))
    score(session, model, "in", "out")
    first.write_bytes(b"damaged")
    assert counts(score(session, model, "in", "out")) == (124, 120, 4, 0)


def test_small_files_score_the_same_together_as_alone(session, model, tmp_path, monkeypatch):
    short = clips(4, first=120)
    write(tmp_path / "in/1a.parquet", {"clip_id": short["clip_id"], "belief_content": short["belief_content"][:, :5]})
    score(session, model, "in", "together", precision="fp32")
    monkeypatch.setattr(worker, "SMALL_BYTES", 0)
    score(session, model, "in", "alone", precision="fp32", rescore=True)
    together, alone = pq.read_table("together"), pq.read_table("alone")
    assert together["clip_id"] == alone["clip_id"]
    assert together["danger"].to_numpy() == pytest.approx(alone["danger"].to_numpy(), abs=1e-6)


def test_a_saved_file_goes_once_none_of_its_parts_is_wanted(session, model, tmp_path):
    for seed in range(3):
        for index in range(3):
            write(tmp_path / f"in/{index}.parquet", clips(4, seed, first=4 * index))
        score(session, model, "in", "out")
    assert len(names_in(".riskheads/scores/model/files")) == 1


def test_rejects_and_repeats_are_reported_on_every_run(session, model, tmp_path):
    rows = clips(4)
    rows["belief_content"][1] = np.nan
    rows["belief_content"][2] = 3e38
    write(tmp_path / "in/3.parquet", rows)
    for scored in (122, 0):
        result = score(session, model, "in", "out", read=ReadOptions(max_rejects=0.02))
        assert (counts(result), result["rows_repeated"]) == ((124, scored, 122 - scored, 2), 2)
        rejected = pq.read_table(result["rejected"]).to_pydict()
        assert (rejected["clip_id"], rejected["source"]) == (rows["clip_id"][1:3], [str(tmp_path / "in/3.parquet")] * 2)


def truncated(session, folder):
    content = (folder / "in/1.parquet").read_bytes()
    (folder / "in/1.parquet").write_bytes(content[:-20])


def emptied(session, folder):
    for file in (folder / "in").iterdir():
        write(file, pq.read_table(file)[:0])


def other_backbone(session, folder):
    shutil.move("in", "raw")
    import_(session, "danger", "raw", "in", backbone="clip")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (truncated, r"Can't read .*1\.parquet"),
        (emptied, "is empty"),
        (other_backbone, "backbone clip; expected dino"),
        (lambda _, d: write(d / "in/1.parquet", clips(width=8)), r"1\.parquet has features 8 wide; expected 16"),
        (lambda _, d: write(d / "in/1.parquet", clips(4) | {"clip_id": ["a", None, None, "b"]}), "2 of 84 rows"),
        (lambda _, d: write(d / "in/1.parquet", customers()), "has no column belief_content"),
    ],
)
def test_bad_data_leaves_the_earlier_result(session, model, tmp_path, spoil, cause):
    score(session, model, "in", "out")
    before = Path("out/scores.parquet").read_bytes()
    spoil(session, tmp_path)
    with pytest.raises(DataError, match=cause):
        score(session, model, "in", "out")
    assert (names_in("out"), Path("out/scores.parquet").read_bytes()) == (["scores.parquet"], before)


def test_no_file_of_the_users_is_replaced(session, model, tmp_path):
    mine = write(tmp_path / "theirs/scores.parquet", clips())
    for out in ("theirs", mine, "in", "in/scores", ".", mine / "below a file"):
        with pytest.raises(UsageError):
            score(session, model, "in", out)
    assert pq.read_table(mine).column_names == list(clips())


def test_keys_keep_their_type_and_kept_columns_their_values(session, tmp_path):
    rows = customers(3) | {"customer_id": pa.array([7, 8, 9], pa.uint16()), "score": ["x", "y", "z"]}
    model = register(session, "probability")
    score(session, model, write(tmp_path / "in.parquet", rows), "out.parquet", keep=("score",))
    scores = pq.read_table("out.parquet")
    assert (scores["customer_id"].type, scores["as_of"].to_pylist()) == (pa.uint16(), rows["as_of"])
    assert scores["input_score"].to_pylist() == rows["score"]
    with pytest.raises(UsageError, match=r"no column lable.*\nDid you mean label"):
        score(session, model, "in.parquet", "out.parquet", keep=("lable",))


def test_overlapping_runs_never_show_a_reader_half_a_result(session, model):
    other = register(session, "danger")
    score(session, model, "in", "out")

    def publish(version):
        for _ in range(4):
            score(Session(session.workspace.root), version, "in", "out", rescore=True)

    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(publish, version) for version in (model, other, model)]
        while not all(run.done() for run in runs):
            with pa.OSFile("out/scores.parquet") as file:
                scores = pq.read_table(file)
            assert (len(scores), len(scores["model_version"].unique()), names_in("out")) == (120, 1, ["scores.parquet"])
        assert [run.result() for run in runs] == [None] * 3


def test_inspect(session, tmp_path):
    rows = customers(5) | {"customer_id": [1, 1, 2, 3, None], "label": ["a", "a", "b", None, "b"]}
    found = inspect(session, at(write(tmp_path / "a.parquet", rows)), None, {}, ReadOptions())
    assert (found["head"], found["features"]) == ("probability", [{"dtype": "float32", "shape": [16], "rows": 4}])
    assert (found["labels"], found["rows_unlabelled"], found["rows_repeated"]) == ({"a": 2, "b": 1}, 1, 1)
    assert found["problems"] == {"null customer_id": 1}


def test_files_that_spell_a_key_differently_publish_one_type(session, tmp_path):
    write(tmp_path / "in/a.parquet", customers(2) | {"customer_id": [2**60 + 1, 5]})
    write(tmp_path / "in/b.parquet", customers(1) | {"customer_id": [6.0], "as_of": [pd.Timestamp("2026-01-13")]})
    write(tmp_path / "in/c.parquet", customers(1) | {"as_of": ["2026-01-13"]})
    score(session, register(session, "probability"), "in", "out")
    scores = pq.read_table("out").to_pydict()
    assert (scores["customer_id"], scores["as_of"]) == ([2**60 + 1, 5, 6, 0], customers(4)["as_of"])


def test_an_unpublished_column_may_differ_in_type(session, model, tmp_path):
    write(tmp_path / "in/3.parquet", clips(2, first=120) | {"video_id": [1, 2]})
    assert score(session, model, "in", "out")["rows_scored"] == 122
