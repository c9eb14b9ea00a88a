import numpy as np
import pyarrow.parquet as pq
import pytest

from tests import support
from tests.support import command, write

pytestmark = pytest.mark.ray


def test_a_third_head_is_trained_monitored_and_reviewed_with_no_change_to_pipelines(session, tmp_path, monkeypatch):
    monkeypatch.setattr(support, "COMMAND", [*support.COMMAND[:2], "tests.system.toy_head"])
    vectors = np.random.default_rng(0).normal(size=(500, 4))
    states = np.where(vectors[:, 0] > 0, "faulty", "sound")
    write(tmp_path / "in.parquet", {"item_id": range(500), "vector": vectors, "state": states})
    command("train", "toy", "in.parquet", "--name=toy", "--set=train.epochs=5")
    assert command("promote", "toy", "--on=in.parquet")["evidence"]["challenger"] > 0.95
    command("score", "toy", "in.parquet", "--to=out")
    assert (pq.read_table("out")["band"].to_numpy() == states).mean() > 0.95
    (tmp_path / "nightly.yaml").write_text("models: [{name: toy, data: in.parquet, to: nights, labels: in.parquet}]")
    assert command("nightly", "nightly.yaml")["models"][0]["monitor"]["nights"][0]["metrics"]["auroc"] > 0.95
    assert command("review", "toy", "in.parquet", "--top=5", "--to=queue.csv")["bands"] == {"faulty": 5}
