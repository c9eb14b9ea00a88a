import numpy as np
import pyarrow.parquet as pq
import pytest
import requests

from pipelines.promotion import driver as promoting
from tests import processes
from tests.support import as_table, clips, customers, register, score, write

pytestmark = pytest.mark.ray


@pytest.mark.parametrize(
    ("head", "rows", "column"), [("danger", clips(5), "danger"), ("probability", customers(5), "score")]
)
def test_mlflow_serves_the_batch_scores(session, tmp_path, head, rows, column):
    version, port = register(session, head), processes.free_port()
    promoting.promote(session, version, None)
    score(session, version, write(tmp_path / "in.parquet", rows), "out", precision="fp32")
    wanted = [name for name in rows if name not in ("tta", "as_of", "label", "video_id")]
    serve = [
        "mlflow",
        "models",
        "serve",
        "-m",
        "models:/model@champion",
        "--env-manager",
        "local",
        "-h",
        "127.0.0.1",
        "-p",
        port,
    ]
    with processes.server(serve, port, tmp_path, {"MLFLOW_TRACKING_URI": session._store.uri}):
        table = as_table(rows).select(wanted)
        records = table.to_pylist()
        for body in ({"dataframe_records": records}, {"inputs": records}, {"inputs": table.to_pydict()}):
            answer = requests.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=60)
            assert answer.ok, answer.text
            served = [row[column] for row in answer.json()["predictions"]]
            assert served == pytest.approx(pq.read_table("out")[column].to_pylist(), abs=1e-6)
        narrow = as_table(rows | {name: rows[name][..., :3] for name in wanted if np.ndim(rows[name]) == 3})
        answer = requests.post(answer.url, json={"inputs": narrow.select(wanted).to_pydict()}, timeout=60)
        assert (answer.status_code, "3 wide; this model takes 16" in answer.text) == (400, True)
