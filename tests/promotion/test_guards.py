"""What a model, and the checks before publishing, must refuse."""

import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from pipelines.base.errors import DataError, PromotionRefused, UsageError
from pipelines.evaluation.driver import evaluate
from pipelines.evaluation.held_out import EvaluateRequest
from pipelines.features.read_options import ReadOptions
from pipelines.features.specs import make_spec
from pipelines.promotion import driver as promoting
from pipelines.registry.model_ref import ModelRef
from pipelines.scoring import driver as scoring
from pipelines.training import driver as training
from pipelines.training.request import TrainRequest
from pipelines.training.settings import TrainSettings
from tests.support import (
    as_table,
    at,
    clips,
    customers,
    forget,
    import_,
    knowing_weights,
    random_weights,
    register,
    score,
    write,
)
from tests.telling import telling_model, valued, write_values


@pytest.fixture
def train(session, training_without_ray):
    def run(head, data, options=None, **request):
        spec = make_spec(head, {"hidden": 16} if head == "danger" else options or {})
        result = training.train(session, TrainRequest("model", spec, TrainSettings(epochs=1), at(data), **request))
        return session.registry.resolve(ModelRef("model", result["model_version"]))

    return run


def long_customers(**more):
    rows = customers(200)
    rows["hidden_states"] = np.tile(rows["hidden_states"], (1, 11, 1))
    return rows | more


def test_a_model_refuses_rows_without_the_lengths_that_it_was_trained_with(session, train):
    rows = as_table(long_customers())
    write(Path("a.parquet"), rows.rename_columns({"tx_length": "n_tx"}))
    mapped = ReadOptions({"tx_length": "n_tx"})
    version = train("probability", "a.parquet", read=mapped)
    import_(session, "probability", "a.parquet", "forgot")
    import_(session, "probability", "a.parquet", "mapped", columns=mapped.columns)
    for data in ("a.parquet", "forgot"):
        with pytest.raises(DataError, match=r"came without tx_length.*--column tx_length=NAME"):
            score(session, version, data, "out")
    assert (
        score(session, version, "a.parquet", "out", read=mapped)["bands"]
        == score(session, version, "mapped", "out")["bands"]
    )
    write(Path("pooled.parquet"), {"customer_id": [1], "pooled": np.ones((1, 16))})
    assert score(session, version, "pooled.parquet", "out")["rows_in"] == 1
    write(Path("both/a.parquet"), rows)
    shutil.copy("a.parquet", "both/b.parquet")
    with pytest.raises(DataError, match="only some of the rows came with tx_length"):
        train("probability", "both")


def test_a_model_refuses_clips_without_its_mask_or_longer_than_its_own(session, train):
    version, rows = train("danger", write(Path("a.parquet"), clips(80))), clips(4)
    write(Path("unmasked.parquet"), as_table(rows).drop_columns("valid_frames"))
    videos = {
        "clip_id": rows["clip_id"],
        "belief_content": np.ones((4, 70, 16)),
        "valid_frames": np.ones((4, 70), bool),
    }
    write(Path("videos.parquet"), videos)
    for name, cause in (
        ("unmasked", "came without valid_frames"),
        ("videos", "up to 8 frames.*for whole videos, give a --window"),
    ):
        import_(session, "danger", f"{name}.parquet", name)
        for data in (f"{name}.parquet", name):
            with pytest.raises(DataError, match=cause):
                score(session, version, data, "out")
    write(Path("padded.parquet"), videos | {"valid_frames": np.tile(np.arange(70) < 8, (4, 1))})
    assert score(session, version, "padded.parquet", "out")["rows_rejected"] == 0


def test_a_version_without_a_backbone_takes_the_champions(session, train):
    write(Path("a.parquet"), customers(200))
    import_(session, "probability", "a.parquet", "cache", backbone="other")
    promoting.promote(session, register(session, "probability", backbone="ours"), None)
    for version in (register(session, "probability", knowing_weights(1)), train("probability", "a.parquet")):
        with pytest.raises(DataError, match="backbone other; expected ours"):
            score(session, version, "cache", "out")


def test_old_rows_never_hide_the_rejects_of_new_ones(session):
    version = telling_model(session)
    write_values("in/old.parquet", valued(range(1000)))
    score(session, version, "in", "out")
    write_values("in/bad.parquet", valued(range(1000, 1005), np.nan))
    for night in (2, 3):
        with pytest.raises(DataError, match=r"5 of 5 new rows were rejected.*\n.*remove .*bad\.parquet"):
            score(session, version, "in", "out")
        write_values(f"in/{night}.parquet", valued(range(1000 * night, 1000 * night + 1000)))
    score(session, version, "in", "out", read=ReadOptions(max_rejects=1))
    assert score(session, version, "in", "out")["rows_rejected"] == 5


@pytest.mark.parametrize("in_a_table", [False, True])
@pytest.mark.parametrize("spoilt", ["label", "features"])
def test_unlabelled_rows_never_hide_the_rejects_of_labelled_ones(session, train, spoilt, in_a_table):
    values, labels = valued(range(2000)), ["likely", "unlikely"] * 15 + [None] * 1970
    if spoilt == "label":
        labels[:9] = ["likly"] * 9
    else:
        values |= valued(range(9), np.nan)
    write_values("a.parquet", values, **({} if in_a_table else {"label": labels}))
    table = at(write(Path("labels.parquet"), {"customer_id": range(30), "label": labels[:30]})) if in_a_table else None
    with pytest.raises(DataError, match="9 of 30 labelled rows were rejected"):
        train("probability", "a.parquet", labels=table)
    with pytest.raises(DataError, match="9 of 30 labelled rows were rejected"):
        evaluate(session, telling_model(session), EvaluateRequest(at("a.parquet"), table))


@pytest.fixture
def growing(session, train):
    """A model, and a way to add a night to its cache and score that."""
    version = train("probability", write(Path("past.parquet"), customers(1500, 99)))

    def night(number, scale=1, size=1500, **options):
        rows = customers(size, number, first=10_000 * number)
        write(Path(f"in/{number}.parquet"), rows | {"hidden_states": rows["hidden_states"] * scale})
        import_(session, "probability", "in", "cache")
        return again(**options)

    def again(**options):
        return score(session, version, "cache", "out", **options)["drift"]

    assert night(1)["status"] == "ok"
    return night, again


def test_a_blocked_night_stays_blocked_until_the_remedy_is_followed(growing):
    night, _ = growing
    for number, scale, size in ((2, 3, 100), (3, 1, 1500), (4, 1, 1500)):
        with pytest.raises(DataError, match="has drifted") as refusal:
            night(number, scale, size, on_drift="block")
    _, _, cache, option, source = shlex.split(refusal.value.remedy.split("`")[1])
    assert (option, forget(cache, source)["rows_retired"]) == ("--source", 100)
    assert night(5, on_drift="block")["status"] == "ok"
    assert len(pq.read_table("out")) == 6000


def test_a_warning_stays_until_the_rows_are_accepted_whatever_is_damaged(growing):
    night, again = growing
    assert night(2, 3, 100)["status"] == again()["status"] == night(3)["status"] == "drifted"
    next(Path(".riskheads/scores/model/deliveries").glob("drifted*.json")).write_bytes(b"{")
    for manifest in Path(".riskheads/scores/model/manifests").iterdir():
        manifest.unlink()
    assert again()["status"] == "drifted"
    assert again(accept_drift=True, on_drift="block")["status"] == "accepted"
    assert {key: night(4, on_drift="block")[key] for key in ("status", "rows_accepted")} == {
        "status": "ok",
        "rows_accepted": 100,
    }


@pytest.mark.parametrize("data", ["cache", "in"])
def test_a_verdict_outlasts_touching_moving_and_other_runs(session, growing, data):
    night, _ = growing
    version = session.registry.versions("model")[0]
    score(session, version, data, "out")
    for _ in range(7):
        score(session, version, "past.parquet", "out")
    night(2, 3, 100)
    for mishap in (
        lambda: None,
        lambda: (shutil.copytree("in", "new") and shutil.rmtree("in")) or shutil.move("new", "in"),
    ):
        mishap()
        import_(session, "probability", "in", "cache")
        assert score(session, version, data, "out")["drift"]["status"] == "drifted"


def test_rows_that_are_rewritten_in_the_cache_are_not_new(session, growing):
    _, again = growing
    Path("in/1.parquet").unlink()
    rows = customers(100, 2, first=11_499)  # one returning customer
    write(Path("in/2.parquet"), rows | {"hidden_states": rows["hidden_states"] * 3})
    assert import_(session, "probability", "in", "cache")["rows_replaced"] == 1
    with pytest.raises(DataError, match=r"forget \S+ --source \S+/2\.parquet`"):
        again(on_drift="block")


def test_adopted_weights_are_judged_only_on_rows_known_to_be_new(session):
    on = EvaluateRequest(at(write(Path("all.parquet"), customers(600))))
    with pytest.raises(PromotionRefused, match=r"--trained-on DATA, or pass --unseen"):
        promoting.promote(session, register(session, "probability", knowing_weights(2)), on)
    seen = write(Path("seen.parquet"), as_table(customers(600))[:400])
    recorded = register(session, "probability", knowing_weights(2), trained_on=seen)
    evidence = promoting.promote(session, recorded, on)["evidence"]
    assert (evidence["rows"], evidence["rows_seen"]) == (200, 400)
    served = next(Path(".riskheads/mlflow/artifacts", recorded.run_id).rglob("MLmodel")).parent
    assert not list(served.rglob("*.parquet"))


@pytest.mark.parametrize(
    ("head", "rows"), [("danger", clips(80) | {"hazard": [0] * 80}), ("probability", customers(80))]
)
def test_a_wrong_metric_is_refused_before_any_scoring(session, head, rows):
    version = register(session, head, random_weights(head, **({"n_hazards": 2} if head == "danger" else {})))
    on = EvaluateRequest(at(write(Path("a.parquet"), rows)))
    with pytest.raises(UsageError, match="no metric aucroc"):
        promoting.promote(session, version, on, metric="aucroc")
    assert not Path(".riskheads/scores").exists()
    assert tuple(evaluate(session, version, on)["metrics"]) == make_spec(head, {}).metrics.names


def test_rows_without_labels_start_no_training(session, train):
    write(Path("in/a.parquet"), customers(200))
    import_(session, "probability", "in", "cache")
    first = [train("probability", data).number for data in ("in", "cache")]
    write(Path("in/0.parquet"), as_table(customers(50, first=200)).drop_columns("label"))
    import_(session, "probability", "in", "cache")
    assert [train("probability", data).number for data in ("in", "cache")] == first == [1, 2]
    write(Path("in/b.parquet"), customers(50, first=250))
    assert train("probability", "in").number == 3


def test_validation_leaves_out_what_is_trained_on(train):
    write(Path("a.parquet"), customers(100))
    write(Path("b.parquet"), customers(100, first=70))
    assert train("probability", "a.parquet", val=at("b.parquet")).summary["rows_val"] == 70


@pytest.mark.parametrize("lost", ["", "artifacts/seen/seen.parquet"])
def test_a_version_whose_files_are_gone_is_named_and_can_be_replaced(session, lost):
    dead = telling_model(session)
    promoting.promote(session, dead, None)
    gone = Path(".riskheads/mlflow/artifacts", dead.run_id, lost)
    gone.unlink() if lost else shutil.rmtree(gone)
    del session.registry
    with pytest.raises(DataError, match="The files of model/1 are gone"):
        evaluate(session, dead, EvaluateRequest(at(write_values("a.parquet", valued([1])))))
    assert promoting.promote(session, telling_model(session), None)["model_version"] == 2


def test_evaluations_and_experiments_never_evict_a_nights_scores(session):
    version = telling_model(session)
    night = scoring.ScoreRequest(at(write_values("night.parquet", valued([1]))), at("night"), use="night")
    scoring.score(session, version, night)
    for index in range(6):
        file = write_values(f"{index}.parquet", valued([1, 2]), label=["likely", "unlikely"])
        score(session, version, file, f"out{index}")
        with pytest.raises(PromotionRefused):
            promoting.promote(session, version, EvaluateRequest(at(file)), unseen=True)
    assert scoring.score(session, version, replace(night, out=at("next")))["rows_reused"] == 1


def test_a_null_length_is_rejected_unless_training_rows_had_one(session, train):
    lengths = [None] * 100 + [3] * 100
    write(Path("nulls.parquet"), long_customers(tx_length=lengths))
    import_(session, "probability", "nulls.parquet", "cache")
    strict, lenient = (train("probability", data) for data in (write(Path("a.parquet"), long_customers()), "cache"))
    for data in ("nulls.parquet", "cache"):
        with pytest.raises(DataError, match=r"100 of 200 .* null tx_length"):
            score(session, strict, data, "out")
        assert score(session, lenient, data, "out")["rows_rejected"] == 0


@pytest.mark.parametrize(("padded_to", "limit"), [(8, 8), (10, 10), (70, 12)])
def test_padding_does_not_raise_the_limit_on_frames(session, padded_to, limit):
    rows = {"belief_content": np.ones((2, padded_to, 16)), "valid_frames": np.tile(np.arange(padded_to) < 8, (2, 1))}
    version = register(session, "danger", trained_on=write(Path("a.parquet"), rows | {"clip_id": [1, 2]}))
    assert session.registry.download(version).model.spec.fitted.max_frames == limit


def test_a_label_mapping_is_never_ignored(train):
    with pytest.raises(DataError, match=r"has a label.\n.*--column"):
        train("probability", write(Path("a.parquet"), customers()), read=ReadOptions({"label": "outcome"}))
