"""What `train` makes by default, and what its options promise. The loop runs here, without Ray."""

from datetime import date
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest
import safetensors.torch
import torch

import riskheads
from heads import DangerHead, ProbabilityHead, ProbabilityHeadConfig
from heads.scorer import Scorer
from pipelines.base.errors import UsageError
from pipelines.registry.model_ref import ModelRef
from pipelines.session import Session
from pipelines.training.settings import train_config
from tests.support import CLASSES, as_table, at, clips, customers, knowing_weights, write

pytestmark = pytest.mark.usefixtures("session", "training_without_ray")
SMALL = {"head.hidden": 16, "train.epochs": 6, "train.lr": 3e-3}


def rare(rows=3000, seed=0, width=12, first=0, signal=1.0):
    """Few are likely, and for none is that the likeliest class."""
    rng = np.random.default_rng(seed)
    pooled = rng.standard_normal((rows, width), np.float32)
    label = np.searchsorted([1.5, 2.6], signal * pooled[:, 0] + rng.normal(0, 1.2, rows))
    return {"customer_id": first + np.arange(rows), "pooled": pooled, "label": np.array(CLASSES)[label]}


def train(rows, head="probability", name="model", **options):
    file = write(Path(f"in{len(list(Path().glob('in*')))}.parquet"), rows)
    return riskheads.train(head, file, name=name, **options)


def bundle_of(result):
    registry = Session(at(".riskheads")).registry
    return registry.download(registry.resolve(ModelRef.parse(result.model)))


def predicted(result, rows):
    return riskheads.load(result.model).predict(as_table(rows))


def in_other_units(rows, column):
    rng = np.random.default_rng(1)
    scale = 10 ** rng.uniform(-3, 3, rows[column].shape[-1])
    return rows | {column: ((rows[column] + rng.normal(0, 100, len(scale))) * scale).astype(np.float32)}


@pytest.mark.parametrize(
    ("head", "rows", "column", "score", "settings"),
    [("probability", rare(1000), "pooled", "score", {}), ("danger", clips(400), "belief_content", "danger", SMALL)],
)
def test_units_change_no_score_and_the_original_head_gives_the_same(head, rows, column, score, settings, monkeypatch):
    scaled = in_other_units(rows, column)
    plain, other = (train(some, head, settings=settings | {"train.precision": "fp32"}) for some in (rows, scaled))
    expected = predicted(plain, rows)[score].to_numpy()
    assert expected.std() > 0.02
    assert predicted(other, scaled)[score].to_numpy() == pytest.approx(expected, abs=0.01)
    model, features = bundle_of(other).model, torch.tensor(scaled[column])
    original = DangerHead(16, 16) if head == "danger" else ProbabilityHead(ProbabilityHeadConfig(hidden_dim=12))
    original.eval().load_state_dict(model.weights)
    if head == "danger":
        found = original(features, torch.tensor(rows["valid_frames"]))["clip"]
        in_bf16 = Scorer(model, "bf16").score_columns(**{name: scaled[name] for name in (column, "valid_frames")})
        assert in_bf16["danger"].to_numpy() == pytest.approx(expected, abs=0.02)
    else:
        found = original.score(original(features) / model.spec.fitted.temperature)
    assert found.detach().numpy() == pytest.approx(expected, abs=0.01)


def test_a_channel_that_was_constant_cannot_upset_a_score():
    rows = rare(600)
    rows["pooled"][:, 5] = 7
    result, before = train(rows), rows["pooled"].copy()
    rows["pooled"][:, 5] = 1e6
    assert predicted(result, rows) == predicted(result, rows | {"pooled": before})


def test_bands_hold_their_shares_of_new_rows_and_change_no_probability():
    rows, new = rare(), rare(20_000, 1, first=10**6)
    result = train(rows)
    scores = predicted(result, new)
    for name in CLASSES:
        assert pc.equal(scores["band"], name).to_numpy().mean() == pytest.approx(
            (new["label"] == name).mean(), rel=0.25
        )
    is_likely, score = pc.equal(scores["band"], "likely").to_numpy(), scores["score"].to_numpy()
    assert score[is_likely].min() >= result.bands["likely"].cut_off > score[~is_likely].max()
    assert (result.members, result.rows_train + result.rows_val + result.rows_test) == (5, 3000)
    assert all(word in str(result) for word in ("ambiguous", "cut-off", "linear model"))
    assert riskheads.score(result.model, write(Path("new.parquet"), new), to="out").drift.status == "ok"

    likeliest = predicted(train(rows, settings={"head.bands": "Likeliest"}), new)
    assert likeliest["score"] == scores["score"]
    chances = np.stack([likeliest[f"p_{name}"] for name in CLASSES], axis=1)
    assert likeliest["band"].to_pylist() == np.array(CLASSES)[chances.argmax(1)].tolist()
    sized = train(rows, settings={"head.band_shares": {"likely": 0.02}})
    assert (sized.bands["likely"].share, sized.bands["ambiguous"].rows) == (
        pytest.approx(0.02, abs=1e-3),
        result.bands["ambiguous"].rows,
    )


def test_a_name_keeps_its_champions_rule_and_the_same_request_stays_the_same():
    first = train(rows := rare(600), name="new")
    riskheads.promote("new", force=True)
    assert riskheads.train("probability", "in0.parquet", name="new").model == first.model
    safetensors.torch.save_file(knowing_weights(1), "old.safetensors")
    with pytest.raises(riskheads.UsageError, match="needs validation rows"):
        riskheads.register("probability", "old.safetensors", name="old", settings={"bands": "shares"})
    riskheads.promote(riskheads.register("probability", "old.safetensors", name="old").model, force=True)
    assert train(rows, name="old").bands["likely"].cut_off is None
    assert train(rows, name="old", settings={"head.band_shares.likely": 0.1}).bands["likely"].cut_off


@pytest.mark.parametrize("given", [{}, {"head.alert_from": 0.4}])
def test_default_cut_offs_are_raised_above_most_calm_clips_and_given_ones_stay(given):
    rows = clips(800)
    is_calm = np.arange(800) // 4 % 5 == 0  # so that nearly every clip looks dangerous
    rows["tta"] = np.where(is_calm, np.inf, 0)[:, None].repeat(8, 1).astype(np.float32)
    result = train(rows, "danger", settings=SMALL | given)
    spec, bands = bundle_of(result).model.spec, result.bands
    calm = bands["silent"].rows * (bands["silent"].precision or 0) + sum(
        bands[name].rows * (1 - (bands[name].precision or 0)) for name in ("observe", "alert")
    )
    if given:
        assert (spec.fitted.alert_from, spec.inherited({})["alert_from"]) == (0.4, 0.4)
    else:
        assert bands["alert"].rows * (1 - (bands["alert"].precision or 0)) <= 0.1 * calm + 1e-6
        assert (bands["silent"].recall >= 0.7, spec.inherited({}).keys() & {"alert_from", "observe_from"}) == (
            True,
            set(),
        )


def test_it_says_when_it_beats_no_baseline_and_is_no_worse_than_a_linear_truth(capsys):
    noise = train(rare(signal=0))
    assert (noise.baselines.beats_constant, "not clearly beat a constant" in capsys.readouterr().err) == (False, True)
    linear = train(rare(1500, width=200, signal=2))
    assert linear.baselines.model.log_loss <= linear.baselines.linear.log_loss + 1e-4
    judged = riskheads.evaluate(linear.model, write(Path("new.parquet"), rare(5000, 1, 200, 10**6, signal=2)))
    assert judged.baselines.model.log_loss == pytest.approx(judged.metrics["log_loss"])
    assert (
        judged.baselines.model.log_loss < judged.baselines.linear.log_loss + 0.005 < judged.baselines.constant.log_loss
    )
    assert judged.baselines.verdict in Path(judged.report).read_text()
    rows = rare()
    rows["label"] = np.where(rows["pooled"][:, 0] * rows["pooled"][:, 1] > 0.5, "likely", "unlikely")
    assert train(rows).baselines.beats_linear


@pytest.mark.parametrize("width", [4, 40, 100])
def test_a_width_that_the_user_gives_is_the_heads(width):
    result = train(customers(600), settings={"head.mlp_hidden": width})
    assert (len(bundle_of(result).model.weights["mlp.0.bias"]), result.val_auroc > 0.85) == (width, True)
    assert (
        riskheads.evaluate(result.model, write(Path("new.parquet"), customers(500, 1, first=600))).metrics["auroc"]
        > 0.85
    )


def test_trials_are_child_runs_and_the_best_is_registered(session):
    tried = {"train.lr": [0, 3e-3], "head.mlp_hidden": [32, 256]}
    result = train(rows := rare(600), try_=tried, settings={"train.epochs": 3})
    [best] = [trial for trial in result.trials if trial.registered]
    assert (best.val_loss, best.settings["train.lr"]) == (min(trial.val_loss for trial in result.trials), 3e-3)
    client = session._store.client
    for trial in result.trials:
        run = client.get_run(trial.run_id)
        assert (run.data.tags["mlflow.parentRunId"], run.info.status) == (result.run_id, "FINISHED")
        assert run.data.params["head.mlp_hidden"] == str(trial.settings["head.mlp_hidden"])
        assert len(client.get_metric_history(trial.run_id, "val_average_precision")) == 3
    alone = train(rows, name="alone", settings={"train.epochs": 3} | best.settings)
    torch.testing.assert_close(bundle_of(alone).model.weights, bundle_of(result).model.weights)
    assert (
        riskheads.train("probability", "in0.parquet", name="model", try_=tried, settings={"train.epochs": 3}) == result
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"try_": {"train.val_share": [0.1, 0.2]}}, "can't differ in train.val_share"),
        ({"try_": {"head.headline": ["likely", "ambiguous"]}}, "can't differ in head.headline"),
        ({"try_": {"train.lrr": [1]}}, "Did you mean train.lr"),
        ({"try_": {"train.lr": []}}, "at least 1 item"),
        ({"try_": {"train.seed": range(20), "train.epochs": range(1, 20)}}, "380 trials"),
        ({"settings": {"train.split_by": "shop"}}, "names shop"),
        ({"settings": {"train.test_from": "2026-01-01"}}, "not every file has as_of"),
        ({"settings": {"train.members": 3, "train.val_share": 0.2}}, "val_share says which rows"),
        ({"settings": {"head.band_shares": {"likly": 0.1}}}, "names likly"),
        ({"settings": {"head.band_shares": {"likely": 0.6, "ambiguous": 0.6}}}, "add up to 1.2"),
        ({"settings": {"head.bands": "shares", "train.val_share": 0}}, "bands can't be fitted"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(options, message):
    with pytest.raises(riskheads.UsageError, match=message):
        train(rare(300), **options)


def test_init_starts_from_the_weights_and_inherits_the_seen_rows_and_backbone():
    old, new = in_other_units(rare(1000), "pooled"), in_other_units(rare(1500, 1, first=1000), "pooled")
    first = train(old, backbone="ours")
    frozen = train(new, init=first.model, settings={"train.lr": 0, "train.epochs": 1})
    torch.testing.assert_close(bundle_of(frozen).model.weights, bundle_of(first).model.weights, rtol=1e-4, atol=1e-3)
    assert (frozen.backbone, frozen.initialised_from) == ("ours", first.model)
    assert riskheads.evaluate(frozen.model, "in0.parquet").rows_evaluated == first.rows_test
    harmed = train(new, init=first.model, settings={"train.lr": 3, "train.epochs": 1})
    assert (harmed.best_step, harmed.val_loss) == (0, frozen.val_loss)
    with pytest.raises(riskheads.UsageError, match="sizes or classes are not those of model/1"):
        train(new, init=first.model, settings={"head.mlp_hidden": 9})
    with pytest.raises(riskheads.DataError, match="backbone theirs; expected ours"):
        train(new, init=first.model, backbone="theirs")


def test_weights_without_a_record_of_their_rows_do_not_gain_one_by_init():
    safetensors.torch.save_file(knowing_weights(1), "old.safetensors")
    adopted = riskheads.register("probability", "old.safetensors", name="model")
    result = train(customers(1000), init=adopted.model, settings={"train.epochs": 1})
    with pytest.raises(riskheads.PromotionRefused, match="nothing records"):
        riskheads.promote(result.model, on="in0.parquet")
    assert riskheads.promote(result.model, on="in0.parquet", unseen=True).evidence.rows == result.rows_test


def test_a_night_starts_from_the_champion_once_for_each_new_set_of_rows():
    Path("night.yaml").write_text(
        "models: [{name: m, head: probability, data: in, to: out, "
        "retrain: {init: champion, try: {train.seed: [1, 2]}, train: {epochs: 3}}}]"
    )
    write(Path("in/a.parquet"), customers(800))
    versions = [riskheads.nightly("night.yaml").models[0].retrain.model_version for _ in range(2)]
    write(Path("in/b.parquet"), customers(800, 1, first=800))
    versions += [riskheads.nightly("night.yaml").models[0].retrain.model_version for _ in range(2)]
    assert versions == [1, 1, 2, 2]
    assert [one.initialised_from for one in riskheads.models("m").models[0].versions] == [None, "m/1"]


@pytest.mark.parametrize("in_labels", [False, True])
def test_rows_that_share_a_value_stay_on_one_side(in_labels):
    rows = rare(1200) | {"shop": np.arange(1200) % 60}
    labels = write(Path("labels.parquet"), {name: rows[name] for name in ("customer_id", "label", "shop")})
    data = {name: values for name, values in rows.items() if name != "shop"} if in_labels else rows
    result = train(data, labels=labels if in_labels else None, settings={"train.split_by": "shop", "train.epochs": 1})
    held_out = riskheads.evaluate(result.model, write(Path("all.parquet"), rows), by="shop").slices
    assert ({one.rows for one in held_out.values()}, 20 * len(held_out)) == ({20}, result.rows_test)


def test_rows_from_a_date_on_are_the_test():
    rows = customers(900) | {"as_of": [date(2026, month, 1) for month in (1, 2, 3)] * 300}
    result = train(rows, settings={"train.test_from": "2026-03-01", "train.epochs": 1})
    judged = riskheads.evaluate(result.model, "in0.parquet", by="as_of")
    assert (result.rows_test, list(judged.slices), judged.rows_evaluated) == (300, ["2026-03-01"], 300)


@pytest.mark.parametrize("spelling", ["2026-03-13", "2026/03/13", "13.03.2026", "3/13/2026", "13 March 2026", 20260313])
def test_the_first_test_day_may_be_spelt_as_any_date(spelling):
    assert train_config(None, {"train.test_from": spelling}).train.test_from == date(2026, 3, 13)


def test_an_ambiguous_first_test_day_is_refused():
    with pytest.raises(UsageError, match="is the day or the month first"):
        train_config(None, {"train.test_from": "01/03/2026"})
