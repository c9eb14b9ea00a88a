import copy

import numpy as np
import pytest
import torch

from heads.compute.precision import Compute
from heads.model import Model
from heads.rows import ColumnError
from heads.scorer import Scorer
from pipelines.features.specs import make_spec
from tests.support import clips, customers, random_weights


@pytest.mark.parametrize(("precision", "worst", "mean"), [("fp32", 1e-4, 1e-4), ("bf16", 0.02, 0.002)])
def test_full_size_scores_stay_within_their_limits(device, precision, worst, mean):
    spec, weights = make_spec("danger", {"in_dim": 10240}), random_weights("danger", width=10240, hidden=512)
    for name in ("clip_mlp.3.weight", "frame_proj.6.weight"):
        weights[name] *= 8  # a trained head's logits are far from zero
    model, rows = Model(spec, weights), clips(32, width=10240)
    with torch.no_grad():
        expected = model.head()(torch.tensor(rows["belief_content"]), torch.tensor(rows["valid_frames"]))
    scores = Scorer(model, precision, device).score_columns(**rows)
    frames = np.array(scores["frame_danger"].to_pylist(), float)
    assert (np.isnan(frames) == ~rows["valid_frames"]).all()
    for error in (scores["danger"].to_numpy() - expected["clip"].numpy(), frames - expected["per_frame"].numpy()):
        assert np.nanmax(np.abs(error)) < worst
        assert np.nanmean(np.abs(error)) < mean


def test_bands_start_at_their_cut_offs():
    chances = torch.tensor([0.0, 0.0999, 0.1001, 0.4999, 0.5, 1.0])
    bands = make_spec("danger", {}).bands.score_and_band({"clip_logit": chances.logit()})["band"]
    assert bands.to_pylist() == ["silent", "silent", "observe", "observe", "alert", "alert"]


def test_a_surface_has_its_own_classes_and_headline():
    options = {"classes": "a,b,c,d", "headline": "b", "mlp_hidden": 8, "hidden_dim": 16}
    model = Model(make_spec("probability", options), random_weights("probability", num_classes=4))
    scores = Scorer(model).score_columns(**customers())
    assert scores.column_names == ["customer_id", "as_of", "score", "band", "p_a", "p_b", "p_c", "p_d"]
    assert scores["score"] == scores["p_b"]
    assert sum(scores[f"p_{name}"].to_numpy() for name in "abcd") == pytest.approx(1)
    with pytest.raises(ColumnError, match="is 5 wide; this model takes 16"):
        Scorer(model).score_columns(**customers(width=5))


def test_a_cpu_without_bf16_computes_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert Compute.choose(make_spec("danger", {})).dtype == torch.float32


def test_the_fitted_temperature_undoes_overconfidence():
    torch.manual_seed(0)
    honest = torch.randn(20_000, 3) * 1.5
    labels = torch.multinomial(honest.softmax(1), 1)[:, 0].numpy()
    fitted = make_spec("probability", {}).bands.fit({"logits": honest * 3}, {"label": labels}, np.full(3, 1 / 3))
    assert fitted["temperature"] == pytest.approx(3, rel=0.05)


def test_cut_offs_fit_the_false_alarm_rates():
    logits = {"clip_logit": torch.linspace(-4, 4, 1000)}
    rates = {"observe_false_alarms": 0.2, "alert_false_alarms": 0.01}
    spec = make_spec("danger", rates)
    spec = spec.updated(**spec.bands.fit(logits, {"clip_danger": np.zeros(1000)}, np.array([1, 0])))
    bands = spec.bands.score_and_band(logits)["band"].to_pylist()
    assert (bands.count("alert"), bands.count("observe")) == (10, 190)


@pytest.mark.parametrize(
    ("options", "cut_offs"),
    [
        ({"observe_from": 0.3, "alert_from": 0.8, "alert_false_alarms": 0.01}, (0.3, 0.5)),
        ({"observe_from": 0.6, "alert_from": 0.8, "alert_false_alarms": 0.01}, (0.6, 0.6)),
        ({"observe_from": 0.3, "alert_from": 0.8, "observe_false_alarms": 0.2}, (0.1, 0.8)),
    ],
)
def test_retraining_inherits_a_given_cut_off_but_no_fitted_one(options, cut_offs):
    heir = make_spec("danger", make_spec("danger", options).inherited({}))
    assert (heir.fitted.observe_from, heir.fitted.alert_from) == cut_offs


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("amd", [True, False])
def test_onednn_serves_amd_alone_and_gives_the_plain_outputs_and_gradients(monkeypatch, amd):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse4a": amd})
    spec, frames = make_spec("danger", {"in_dim": 256, "dropout": 0}), torch.randn(4, 8, 256)
    plain = spec.task.build()
    placed = Compute.choose(spec, "fp32").place(copy.deepcopy(plain))
    with torch.profiler.profile() as profile:
        outputs = [head(frames) for head in (plain, placed)]
    assert any("mkldnn_linear" in event.name for event in profile.events()) == amd
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)
    for out in outputs:
        (out["clip"].sum() + out["per_frame"].sum()).backward()
    torch.testing.assert_close(*([p.grad for p in head.parameters()] for head in (plain, placed)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("sharpness", "dtype"), [(1, torch.bfloat16), (30, torch.float32), (200, torch.float32)])
def test_default_precision_stays_near_fp32_for_any_model(monkeypatch, device, sharpness, dtype):
    monkeypatch.setattr(
        "heads.compute.precision.has_bf16", lambda device: True
    )  # where it isn't native, torch emulates it
    weights, frames = random_weights("danger", width=64, hidden=32), torch.randn(1500, 8, 64)
    model = Model(make_spec("danger", {"in_dim": 64, "hidden": 32}), weights)
    weights["pma.queries"] *= sharpness
    logits = model.head()(frames)["clip_logit"].detach()
    weights["clip_mlp.3.weight"] /= logits.std()
    weights["clip_mlp.3.bias"].sub_(logits.mean()).div_(logits.std())
    scorer = Scorer(model, device=device)
    found = np.concatenate([scorer.score_columns(belief_content=batch)["danger"] for batch in frames.split(100)])
    assert np.abs(found - model.head()(frames)["clip"].detach().numpy()).max() < 0.02
    assert scorer.compute.dtype == dtype


def test_larger_features_are_measured_as_soon_as_they_come(monkeypatch):
    monkeypatch.setattr("heads.compute.precision.has_bf16", lambda device: True)
    scorer = Scorer(Model(make_spec("danger", {"in_dim": 16, "hidden": 16}), random_weights("danger")))
    for scale, dtype in ((1, torch.bfloat16), (1000, torch.float32)):
        scorer.score_columns(belief_content=torch.randn(100, 8, 16) * scale)
        assert scorer.compute.dtype == dtype


def test_columns_in_memory_are_matched_and_required_as_in_files():
    spec = make_spec(
        "probability", {"hidden_dim": 16, "mlp_hidden": 8, "num_tx_positions": 6, "trained_with": "tx_length"}
    )
    scorer, rows = Scorer(Model(spec, random_weights("probability"))), customers()
    expected, lengths = scorer.score_columns(**rows), rows.pop("tx_length")
    assert scorer.score_columns(**rows, txLength=lengths) == expected
    with pytest.raises(ColumnError, match="came without tx_length"):
        scorer.score_columns(**rows)
