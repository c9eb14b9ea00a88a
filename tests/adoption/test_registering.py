import os
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from pipelines.adoption import adopting
from pipelines.adoption import driver as registering
from pipelines.base.errors import DataError, UsageError
from pipelines.promotion import driver as promoting
from tests.support import ROOT, at, clips, customers, golden, random_weights, register, score, write

WEIGHTS = golden("danger_weights")


def prefixed(prefix):
    return {prefix + name: value for name, value in WEIGHTS.items()}


@pytest.mark.parametrize(
    "content",
    [
        WEIGHTS,
        prefixed("module."),
        prefixed("_orig_mod.module."),
        {"epoch": 3, "model_state_dict": prefixed("module."), "optimizer": {"state": {0: {"step": torch.ones(())}}}},
        {"state_dict": prefixed("head.") | {"backbone.weight": torch.ones(2)}},
        {"ema": random_weights("danger"), "model": WEIGHTS},
    ],
)
def test_weights_are_found_and_sized(tmp_path, content):
    torch.save(content, tmp_path / "weights.pt")
    model = adopting.adopt("danger", at(tmp_path / "weights.pt"), None, {})
    assert (model.spec.width, model.spec.options.hidden, model.spec.options.n_hazards) == (48, 32, 8)
    torch.testing.assert_close(model.weights, WEIGHTS, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (golden("probability_weights"), "holds no danger head"),
        ({"a": WEIGHTS, "b": WEIGHTS}, "several danger heads, under a, b"),
        ({name: value for name, value in WEIGHTS.items() if name != "pma.norm.bias"}, r"Missing.*pma\.norm\.bias"),
        (WEIGHTS | {"pma.norm.bias": torch.full((32,), torch.nan)}, "NaN"),
        (torch.nn.Linear(1, 1), "could run code"),
    ],
)
def test_other_files_are_refused(tmp_path, content, cause):
    torch.save(content, tmp_path / "weights.pt")
    with pytest.raises(DataError, match=cause):
        adopting.adopt("danger", at(tmp_path / "weights.pt"), None, {})


def test_an_adopted_head_scores_as_its_weights_say_and_registers_once(session, tmp_path):
    file, case = at(ROOT / "tests/golden/probability_weights.safetensors"), golden("probability_case")
    first, again = (registering.register(session, "probability", file, "model", None, {}) for _ in range(2))
    assert first == again
    assert "head.classes=[unlikely, ambiguous, likely]" in first["assumed"]
    assert session.registry.aliases("model") == {"challenger": 1}
    write(tmp_path / "in.parquet", {"customer_id": range(6), "hidden_states": case["hidden_states"].numpy()})
    score(session, session.registry.versions("model")[0], "in.parquet", "out")
    assert pq.read_table("out")["score"].to_numpy() == pytest.approx(case["score"].numpy(), abs=1e-6)
    with pytest.raises(UsageError, match="names 2 classes, but the head has 3"):
        registering.register(session, "probability", file, "model", None, {"classes": "no,yes"})


FRESH_PROCESS = """
import sys
sys.modules["pipelines"] = None
import mlflow.pyfunc, numpy as np, pandas as pd
for name in ("danger", "probability"):
    model, rows = mlflow.pyfunc.load_model(f"models:/{name}@champion"), pd.read_parquet(f"{name}.parquet")
    assert "/code/heads/" in sys.modules["heads"].__file__ and model.metadata.signature.outputs
    pd.concat([model.predict(rows[:1]), model.predict(rows[1:])]).to_parquet(f"{name}-frames.parquet")
    rows = rows.rename(columns={"tx_length": "txLength", "valid_frames": "Valid Frames"})
    model.predict(rows).to_parquet(f"{name}-names.parquet")
    model.predict(dict(np.load(f"{name}.npz"))).to_parquet(f"{name}-arrays.parquet")
"""


def test_the_registered_model_scores_alike_without_pipelines(session, tmp_path):
    for head, rows in (("danger", clips(9)), ("probability", customers(9))):
        version = register(session, head, name=head)
        promoting.promote(session, version, None)
        score(session, version, write(tmp_path / f"{head}.parquet", rows), head, precision="fp32")
        np.savez(head, **{name: values for name, values in rows.items() if isinstance(values, np.ndarray)})
    subprocess.run(
        [sys.executable, "-c", FRESH_PROCESS], check=True, env=os.environ | {"MLFLOW_TRACKING_URI": session._store.uri}
    )
    for head, column in (("danger", "danger"), ("probability", "score")):
        for form in ("frames", "names", "arrays"):
            found, expected = pq.read_table(f"{head}-{form}.parquet"), pq.read_table(head)
            assert found[column].to_numpy() == pytest.approx(expected[column].to_numpy(), abs=1e-6)
            assert found["band"].to_pylist() == expected["band"].to_pylist()
