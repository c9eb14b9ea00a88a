"""What a release stored opens in every later one. The archives never change.

Each has, for each head: generated rows, their cache, a trained champion in `workspace`, and its fp32 scores.
From version 3 on there is also a cache of videos, with its scores and alerts. From version 4 on, a cache has
forgotten the first customer, and has been published as a night.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import riskheads
from pipelines.base.errors import DataError
from pipelines.evaluation.driver import evaluate
from pipelines.evaluation.held_out import EvaluateRequest
from pipelines.promotion import driver as promoting
from pipelines.registry.model_ref import ModelRef
from pipelines.session import Session
from tests.support import ROOT, at, clips, customers, import_, score, write

ARCHIVES = sorted(Path(__file__).parent.glob("v*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda file: file.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(request.param) as archive:
        archive.extractall(filter="data")
    return Session(at("workspace"))


@pytest.mark.parametrize(("head", "column"), [("danger", "danger"), ("probability", "score")])
def test_caches_models_and_workspaces_open_whole(stored, head, column):
    champion, before = stored.registry.resolve(ModelRef.parse(head)), pq.read_table(f"scores/{head}")
    assert score(stored, champion, f"caches/{head}", f"scores/{head}", precision="fp32")["rows_in"] == len(before)
    for data in (f"caches/{head}", f"{head}.parquet"):
        result = score(stored, champion, data, f"scores/{head}", precision="fp32", rescore=True)
        assert pq.read_table(f"scores/{head}")[column].to_numpy() == pytest.approx(before[column].to_numpy(), abs=1e-5)
        assert result["drift"]["status"] == "ok"
    judged, trained = evaluate(stored, champion, EvaluateRequest(at(f"caches/{head}"))), champion.summary
    assert (judged["rows_seen"], judged["rows_evaluated"]) == (
        trained["rows_train"] + trained["rows_val"],
        trained["rows_test"],
    )
    assert [move["to"] for move in promoting.list_models(stored, head)["models"][0]["promotions"]] == [1]


@pytest.mark.parametrize(("head", "more"), [("danger", clips), ("probability", customers)])
def test_a_stored_cache_takes_copies_and_new_rows(stored, head, more):
    champion, rows = stored.registry.resolve(ModelRef.parse(head)), pq.read_metadata(f"{head}.parquet").num_rows
    Path("in").mkdir()
    shutil.copy(f"{head}.parquet", "in")
    width = stored.registry.download(champion).model.spec.width
    write(Path("in/more.parquet"), more(8, width=width, first=10**6))
    import_(stored, head, "in", f"caches/{head}", backbone="toy")
    result = score(stored, champion, f"caches/{head}", "out")
    assert (result["rows_in"], result["rows_repeated"]) == (rows + 8, 0)


@pytest.mark.parametrize("stored", ARCHIVES[2:], indirect=True, ids=lambda file: file.name)
def test_a_cache_of_windows_opens_whole(stored):
    before = pq.read_table("scores/videos")
    options = {"precision": "fp32", "rescore": True, "workspace": "workspace"}
    assert riskheads.score("danger", "caches/videos", to="scores/videos", alerts="alerts", **options).published
    after, places = pq.read_table("scores/videos"), ["clip_id", "video_id", "frame", "time"]
    assert after.select(places) == before.select(places)
    assert after["danger"].to_numpy() == pytest.approx(before["danger"].to_numpy(), abs=1e-5)


@pytest.mark.parametrize("stored", ARCHIVES[3:], indirect=True, ids=lambda file: file.name)
def test_a_forgotten_id_stays_barred(stored):
    rows = pq.read_table("probability.parquet")
    write(Path("again.parquet"), rows[:5])
    result = riskheads.import_features("probability", "again.parquet", to="caches/forgetful", workspace="workspace")
    assert (result.rows_imported, result.rows_forgotten) == (4, 1)
    assert [night.rows for night in riskheads.monitor("nights", workspace="workspace").nights] == [len(rows) - 1]


def test_mlflow_itself_loads_a_model_of_a_moved_workspace_beside_our_code(stored):
    """A stored model's own script then imports this release's `heads`."""
    stored.registry.names()
    program = """
import sys, heads.model, mlflow, pandas
mlflow.set_tracking_uri(sys.argv[1])
rows = pandas.read_parquet("probability.parquet")[["customer_id", "hidden_states", "tx_length"]]
mlflow.pyfunc.load_model("models:/probability@champion").predict(rows).to_parquet("served.parquet")
"""
    subprocess.run(
        [sys.executable, "-c", program, stored._store.uri], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    served, before = (pq.read_table(file)["score"].to_numpy() for file in ("served.parquet", "scores/probability"))
    assert served == pytest.approx(before, abs=1e-5)


def test_weights_are_guarded_from_when_they_are_first_opened(stored, tmp_path):
    version = stored.registry.resolve(ModelRef.parse("probability"))
    stored.registry.download(version)
    weights = next((tmp_path / "workspace/mlflow/artifacts" / version.run_id).rglob("weights.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x3f")
    with pytest.raises(DataError, match="fails its checksum"):
        Session(at("workspace")).registry.download(version)


def test_newer_formats_are_refused(stored, tmp_path):
    def make_newer(file):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))

    for card in tmp_path.rglob("model.json"):
        make_newer(card)
    with pytest.raises(DataError, match=r"format version 99.*\nUpgrade riskheads"):
        stored.registry.download(stored.registry.resolve(ModelRef.parse("danger")))
    make_newer(tmp_path / "workspace/workspace.json")
    with pytest.raises(DataError, match="format version 99"):
        Session(at("workspace")).registry.names()


def test_the_store_is_backed_up_and_migrated_for_another_mlflow(stored, tmp_path):
    (tmp_path / "workspace/mlflow/ready").write_bytes(b"3.0.0\xff")
    assert stored.registry.names() == ["danger", "probability"]
    assert (tmp_path / "workspace/mlflow/mlflow-3.0.0.db.backup").exists()


def test_a_damaged_database_is_named(stored, tmp_path):
    database = tmp_path / "workspace/mlflow/mlflow.db"
    database.write_bytes(database.read_bytes()[:30_000])
    with pytest.raises(DataError, match=r"mlflow\.db is damaged"):
        stored.registry.names()
