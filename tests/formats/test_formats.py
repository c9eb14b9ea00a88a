"""What a release stored opens in every later one. The archives never change.

v1.tar.xz has, for each head: generated rows, their cache, a trained champion in `workspace`, and its fp32 scores.
"""

import json
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from pipelines.base.errors import DataError
from pipelines.base.model_ref import ModelRef
from pipelines.stages import promoting
from pipelines.stages.evaluating import EvaluateRequest, evaluate
from pipelines.stages.session import Session
from tests.support import at, score


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*.tar.xz")), ids=lambda file: file.name)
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
