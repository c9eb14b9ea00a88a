import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

from heads import DangerHead, ProbabilityHead, ProbabilityHeadConfig
from heads.catalog import HEADS
from heads.probability.export import ProbabilityExport, ProbabilityScores
from pipelines import api
from pipelines.base.errors import RiskheadsError, UsageError
from pipelines.cli.submit import parse
from tests.support import (
    CLASSES,
    ROOT,
    WIDTH,
    as_table,
    clips,
    command,
    customers,
    names_in,
    random_weights,
    register,
    write,
)
from tests.system.toy_head import TOY

FIRST_LAYERS = {"danger": ("pma.in_proj", "frame_proj.0"), "probability": ("mlp.0",)}


def runner(file):
    """From the file's bytes, so that it can't lean on data beside it."""
    session = onnxruntime.InferenceSession(Path(file).read_bytes())
    names = [output.name for output in session.get_outputs()]
    return lambda **inputs: dict(zip(names, session.run(None, inputs), strict=True))


def published(columns):
    api.score("model/1", write(Path("data.parquet"), columns), to="scores", precision="fp32")
    return pq.read_table("scores/scores.parquet").to_pydict()


def assert_close(found, expected):
    np.testing.assert_allclose(found, np.array(expected, np.float32), atol=1e-5, rtol=0, equal_nan=False)


def nan_rows(outputs):
    """The rows that are NaN. They must be so throughout every output, and the others finite."""
    values = np.column_stack(list(outputs.values()))
    refused = np.isnan(values).all(1)
    assert np.isfinite(values[~refused]).all()
    return np.flatnonzero(refused).tolist()


def in_other_units(head, unit, offset):
    """Weights for features of `offset + unit * x`, that score as the usual ones do on x."""
    weights = random_weights(head)
    for layer in FIRST_LAYERS[head]:
        weights[f"{layer}.weight"] /= unit
        weights[f"{layer}.bias"] -= weights[f"{layer}.weight"].sum(1) * offset
    return weights


@pytest.mark.parametrize("hazards", [0, 3])
def test_a_danger_graph_gives_the_published_scores(session, hazards):
    register(session, "danger", random_weights("danger", n_hazards=hazards))
    result = api.export("model/1", to="out/model.onnx")
    outputs = ["danger", "frame_danger", "hazard_probabilities"][: 3 if hazards else 2]
    assert (result.format, result.inputs, result.outputs) == ("onnx", ["belief_content", "valid_frames"], outputs)
    assert (result.max_error < 1e-5, names_in("out")) == (True, ["model.onnx"])

    run, rows = runner(result.file), clips(9)
    frames, valid = rows["belief_content"], rows["valid_frames"]
    frames[~valid] = np.nan
    scores, found = published(rows), run(belief_content=frames, valid_frames=valid)
    scores["frame_danger"] = [[danger or 0 for danger in clip] for clip in scores["frame_danger"]]
    assert list(found) == outputs
    for name in outputs:
        assert_close(found[name], scores[name])

    one_frame = {"belief_content": frames[:1, :1], "valid_frames": valid[:1, :1]}
    assert_close(run(**one_frame)["danger"], api.load("model/1").predict(as_table(one_frame))["danger"])

    valid[1], frames[4, 7, 0], frames[6, 7, 0] = False, np.nan, np.inf
    assert nan_rows(run(belief_content=frames, valid_frames=valid)) == [1, 4, 6]


def test_a_probability_graph_gives_the_published_scores(session):
    register(session, "probability", temperature=0.3, headline="ambiguous", num_tx_positions=4)
    with torch.autocast("cpu"):  # the caller's arithmetic is not the graph's
        result = api.export("model/1", to="model.ONNX")
    assert f"{result.max_error:.1e}" in str(result)
    assert (result.inputs, result.outputs) == (["hidden_states", "tx_length"], ["score", "probabilities"])

    run, rows = runner("model.ONNX"), customers(12)
    states, tx_length = rows["hidden_states"], rows["tx_length"]
    tx_length[0] = 100  # a customer with more transactions than the head reads
    states[np.arange(6) >= np.minimum(tx_length, 4)[:, None]] = np.nan
    scores, found = published(rows), run(hidden_states=states, tx_length=tx_length)
    assert_close(found["score"], scores["score"])
    assert_close(found["probabilities"].T, [scores[f"p_{name}"] for name in CLASSES])

    pooled = states[:1, :4].mean(1, keepdims=True)
    assert_close(run(hidden_states=pooled, tx_length=np.array([1]))["score"], scores["score"][:1])

    short = customers(7)["hidden_states"][:, :3].copy()
    short[5, 0, 0], short[6, 0, 0] = np.nan, -np.inf
    assert nan_rows(run(hidden_states=short, tx_length=np.array([1, 0, 3, 4, -1, 2, 2]))) == [1, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("head", "network"),
    [
        ("danger", DangerHead(WIDTH, hidden=16)),
        ("probability", ProbabilityHead(ProbabilityHeadConfig(hidden_dim=WIDTH, mlp_hidden=8))),
    ],
)
def test_a_state_dict_loads_strictly_and_unchanged(session, head, network):
    register(session, head)
    result = api.export("model/1", to="model.SafeTensors")
    file = str(Path("model.SafeTensors").resolve())
    assert result.to_dict() == {"model_name": "model", "model_version": 1, "file": file, "format": "safetensors"}
    network.load_state_dict(safetensors.torch.load_file(file), strict=True)
    torch.testing.assert_close(network.state_dict(), random_weights(head), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("head", "options", "expected"),
    [
        (
            "danger",
            {"backbone": "vl-2", "alert_from": 0.75, "max_frames": 1},
            {"backbone": "vl-2", "alert_from": "0.75", "band_names": '["silent", "observe", "alert"]'},
        ),
        ("probability", {}, {"name": "dispute_legitimacy", "classes": json.dumps(CLASSES), "headline": "likely"}),
    ],
)
def test_both_files_carry_the_same_metadata(session, head, options, expected):
    settings = session.registry.download(register(session, head, **options)).model.spec.settings()
    graph, weights = (api.export("model/1", to=name).file for name in ("model.onnx", "model.safetensors"))
    metadata = onnxruntime.InferenceSession(graph).get_modelmeta().custom_metadata_map
    with safetensors.safe_open(weights, "pt") as opened:
        assert opened.metadata() == metadata
    expected = expected | {"model_name": "model", "model_version": "1", "head": head}
    assert {name: metadata[name] for name in expected} == expected
    assert set(metadata) == set(expected) | {name for name, value in settings.items() if value is not None}
    assert [place for place in (ROOT, sys.prefix) if str(place).encode() in Path(graph).read_bytes()] == []


@pytest.mark.parametrize(
    ("head", "unit", "offset"), [("danger", 1e-6, 0), ("danger", 1, 1e4), ("probability", 1e6, 1e11)]
)
def test_features_in_any_units_pass_the_check(session, head, unit, offset):
    register(session, head, in_other_units(head, unit, offset))
    assert api.export("model/1", to="model.onnx").max_error < (1e-2 if offset else 1e-5)


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-6, 1e-4)])
def test_a_graph_that_scores_otherwise_replaces_nothing(session, monkeypatch, unit, offset):
    register(session, "probability", in_other_units("probability", unit, offset), temperature=1.1)
    monkeypatch.setattr(ProbabilityExport, "module", lambda _, network: ProbabilityScores(network, 1, 2))
    Path("out").mkdir()
    Path("out/model.onnx").write_text("earlier")
    with pytest.raises(RiskheadsError, match="scores differ from the model's"):
        api.export("model/1", to="out/model.onnx")
    assert (names_in("out"), Path("out/model.onnx").read_text()) == (["model.onnx"], "earlier")


def test_a_head_without_the_part_exports_its_weights_alone(session, monkeypatch):
    monkeypatch.setitem(HEADS, "toy", TOY)
    register(session, "toy", torch.nn.Linear(WIDTH, 1).state_dict(), width=WIDTH)
    assert set(safetensors.torch.load_file(api.export("model/1", to="toy.safetensors").file)) == {"weight", "bias"}
    with pytest.raises(UsageError, match="toy head, which has no ONNX form"):
        api.export("model/1", to="toy.onnx")


def test_a_wrong_place_is_refused(session):
    Path("folder.onnx").mkdir()
    for place, message in [("model.pt", r"\.safetensors or \.onnx"), ("folder.onnx", "is a folder")]:
        with pytest.raises(UsageError, match=message):
            api.export("model/1", to=place)


def test_the_command_writes_the_file_and_submit_checks_its_place(session):
    register(session, "probability")
    words = ["export", "model/1", "--to", "model.safetensors"]
    assert Path(command(*words)["file"]).is_file()
    assert parse(words, as_json=False).paths == ["model.safetensors"]


SCRIPT = """
import logging, os, sys, torch
from pipelines import api

logging.basicConfig(level=logging.INFO)
api.export("model/1", to="model.safetensors")
assert not [name for name in sys.modules if name.startswith("onnx")]
random_state, environment = torch.get_rng_state(), dict(os.environ)
print("from here", file=sys.stderr)
api.export("model/1", to="model.onnx")
assert torch.equal(torch.get_rng_state(), random_state)
assert dict(os.environ) == environment, set(os.environ) ^ set(environment)
"""


def test_a_script_is_left_as_it_was(session, tmp_path):
    register(session, "danger")
    home = tmp_path / "home"
    home.mkdir()
    ours = ("ORT_", "TORCHINDUCTOR_", "XDG_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    env |= {"PYTHONPATH": str(ROOT), "HOME": str(home)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.rpartition("from here\n")[2]) == (0, "", "")
    assert names_in(home) == []  # onnxruntime's telemetry would keep a device id there
