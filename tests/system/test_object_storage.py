"""The guarantees on S3, with a real MLflow server."""

import json
from pathlib import Path

import boto3
import mlflow
import pyarrow.parquet as pq
import pytest
import torch
from deltalake import write_deltalake

import riskheads
from pipelines import CacheWriter, DataError, UsageError
from pipelines.features.discovery import discover
from pipelines.features.rejects import to_parquet
from pipelines.promotion import driver as promoting
from pipelines.session import Session
from pipelines.storage.threads import in_threads
from tests import processes
from tests.nights import champion, night_rows, risk_model
from tests.support import as_table, at, clips, command, import_, read, register, score, write, write_and_interrupt

pytestmark = pytest.mark.ray


def test_sources_cache_workspace_and_scores_in_a_bucket(bucket, mlflow_server, monkeypatch, tmp_path):
    with pytest.raises(UsageError, match="MLFLOW_TRACKING_URI"):
        Session(at(f"{bucket}/workspace")).registry.names()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    session, rows, out = Session(at(f"{bucket}/workspace")), clips(40), f"{bucket}/my scores"
    session.workspace.logs.make_folder()
    at(f"{bucket}/in/a.parquet").write(write(tmp_path / "a.parquet", rows, row_group_size=16).read_bytes())
    import_(session, "danger", f"{bucket}/in/*.parquet", f"{bucket}/cache")
    assert torch.equal(read("danger", f"{bucket}/cache")[1], read("danger", tmp_path / "a.parquet")[1])

    model = register(session, "danger", name="in-a-bucket")
    assert score(session, model, f"{bucket}/cache", out)["rows_scored"] == 40
    with CacheWriter(f"{bucket}/cache", "danger") as writer:
        writer.write(**clips(4, first=40))
    result = score(session, model, f"{bucket}/cache", out)
    assert (result["rows_scored"], result["rows_reused"]) == (4, 40)

    at(f"{bucket}/in/b.parquet").write(to_parquet(as_table(rows))[:-9])
    with pytest.raises(DataError, match=r"b\.parquet"):
        score(session, model, f"{bucket}/in", out)
    assert [entry.base_name for entry in at(out).entries()] == ["scores.parquet"]
    assert (
        sorted(pq.read_table(at(out).path, filesystem=at(out).filesystem)["clip_id"].to_pylist())
        == clips(44)["clip_id"]
    )


def test_shadows_review_and_forgetting_in_a_bucket_with_rays_workers(bucket, mlflow_server, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    monkeypatch.setenv("RISKHEADS_WORKSPACE", f"{bucket}/workspace")
    session = Session(at(f"{bucket}/workspace"))
    session.workspace.logs.make_folder()
    champion(session, noise=1.0, name="shadowed"), risk_model(session, name="shadowed")
    features, labels = night_rows(0)
    at(f"{bucket}/in/a.parquet").write(to_parquet(as_table(features)))
    at(f"{bucket}/labels.parquet").write(to_parquet(as_table(labels)))
    places = {"sources": "in", "cache": "cache", "to": "out", "labels": "labels.parquet"}
    entry = {key: f"{bucket}/{name}" for key, name in places.items()} | {
        "name": "shadowed",
        "shadow": True,
        "workers": 1,
    }
    Path("nightly.yaml").write_text(json.dumps({"models": [entry]}))
    [night] = riskheads.nightly("nightly.yaml").models
    assert (night.score.rows_scored, [one.status for one in night.monitor.shadows]) == (2000, ["better"])

    riskheads.review("shadowed", entry["cache"], top=3, keep="customer_id", workers=1, to=f"{bucket}/queue.csv")
    forgotten = riskheads.forget(entry["cache"], ids=f"{bucket}/queue.csv", scores=entry["to"])
    after = riskheads.monitor(entry["to"], labels=entry["labels"])
    assert (forgotten.rows_retired, after.nights[0].rows, after.shadows[0].evidence.rows) == (3, 1997, 1997)


def test_a_failed_write_leaves_the_earlier_object(bucket):
    file = at(f"{bucket}/file")
    file.write(b"earlier")

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt(file)
    assert file.read() == b"earlier"


def test_listings_go_past_one_page_and_the_endpoint_may_be_in_the_uri(bucket, s3_server, monkeypatch):
    client = boto3.client("s3")
    list(in_threads(lambda n: client.put_object(Bucket=bucket[5:], Key=f"in/{n}.parquet", Body=b"x"), range(1010)))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert len(discover([at(f"{bucket}/in?endpoint_override={s3_server}")]).shards) == 1010


def test_a_delta_table_a_tensor_file_and_a_rerun_job_in_a_bucket(session, bucket, tmp_path):
    for first, mode in ((0, "error"), (8, "overwrite")):
        write_deltalake(tmp_path / "table", as_table(clips(8, first=first)), mode=mode)
    for file in (tmp_path / "table").rglob("*.*"):
        at(f"{bucket}/{file.relative_to(tmp_path)}").write(file.read_bytes())
    assert read("danger", f"{bucket}/table")[0]["clip_id"].to_pylist() == clips(8, first=8)["clip_id"]
    torch.save(torch.ones(8, 16), tmp_path / "clip.pt")
    at(f"{bucket}/clip.pt").write((tmp_path / "clip.pt").read_bytes())
    assert read("danger", f"{bucket}/clip.pt")[1].sum() == 128
    for seed in (0, 1):
        (file := at(f"{bucket}/in/part-{seed}.parquet")).write(to_parquet(as_table(clips(8, seed))))
        result = import_(session, "danger", f"{bucket}/in", f"{bucket}/cache")
        file.delete()
    assert (result["rows_replaced"], len(read("danger", f"{bucket}/cache")[0])) == (8, 8)


def test_the_registry_may_be_on_a_server_of_its_own(mlflow_server, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with processes.mlflow(port := processes.free_port(), tmp_path):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
        monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"http://127.0.0.1:{port}")
        session, seen = Session(at(".riskheads")), write(tmp_path / "in.parquet", clips(8))
        session.workspace.logs.make_folder()
        promoting.promote(session, register(session, "danger", name="apart", trained_on=seen), None)
        assert command("score", "apart", "in.parquet", "--to=out")["rows_in"] == 8
        assert "were used to train" in command("evaluate", "apart", "in.parquet", code=3)["error"]
        served = mlflow.pyfunc.load_model("models:/apart@champion").predict(as_table(clips(8)).to_pandas())
        assert served["clip_id"].tolist() == clips(8)["clip_id"]
