from datetime import date
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from pipelines.base.errors import DataError, UsageError
from pipelines.nightly.config import NightlyConfig
from pipelines.nightly.driver import nightly
from pipelines.promotion import driver as promoting
from pipelines.training import driver as training
from pipelines.training.results import TrainResult
from tests.support import clips, customers, knowing_weights, register, write

CONFIG = """
models:
  - name: dashcam
    sources: clips/{date}
    cache: cache
    to: out/dashcam
  - name: fraud
    data: customers
    to: out/fraud
    retrain: {train: {epochs: 1}}
"""


@pytest.fixture
def night(session, tmp_path):
    write(tmp_path / "clips/2020-01-01/a.parquet", clips(8))
    write(tmp_path / "clips/2020-01-02/a.parquet", clips(4, first=8))
    write(tmp_path / "customers/a.parquet", customers())
    for head, name in (("danger", "dashcam"), ("probability", "fraud")):
        promoting.promote(session, register(session, head, name=name), None)

    def run(day=1, replace=False, dry_run=False, config=CONFIG):
        Path("nightly.yaml").write_text(config)
        return nightly(
            session, NightlyConfig.read(Path("nightly.yaml")), tmp_path, date(2020, 1, day), replace, dry_run
        )

    return run


def test_nights_do_only_new_work_and_past_ones_never_retrain(session, night):
    night(1)
    result = night(2)
    assert [(e["score"]["rows_scored"], e["score"]["rows_reused"]) for e in result["models"]] == [(4, 8), (0, 60)]
    assert pq.read_table("out/dashcam")["date"].to_pylist() == ["2020-01-01"] * 8 + ["2020-01-02"] * 12
    assert len(session.registry.versions("fraud")) == 1
    assert "2 of 2 published" in Path(result["summary"]).read_text()
    child = session._store.client.get_run(result["models"][0]["score"]["run_id"])
    assert child.data.tags["mlflow.parentRunId"] == result["run_id"]
    assert "/nights/2020-01-02/" in result["models"][0]["score"]["rejected"]


def test_one_failure_does_not_stop_the_others(night):
    Path("clips/2020-01-01/b.parquet").write_text("damaged")
    with pytest.raises(DataError, match=r"1 of 2 models .* dashcam.*b\.parquet") as failure:
        night()
    assert (Path("out/fraud/date=2020-01-01").exists(), Path("out/dashcam").exists()) == (True, False)
    assert "b.parquet" in Path(failure.value.details["summary"]).read_text()


def test_another_models_night_takes_replace_and_is_kept(session, night, tmp_path):
    night()
    before = pq.read_table("out/fraud/date=2020-01-01/scores.parquet", partitioning=None)
    promoting.promote(session, register(session, "probability", knowing_weights(1), "fraud"), None)
    with pytest.raises(UsageError, match=r"published by fraud/1.*\n.*--replace"):
        night()
    night(replace=True)
    assert pq.read_table("out/fraud")["model_version"].unique().to_pylist() == [2]
    [kept] = tmp_path.glob(".riskheads/nights/2020-01-01/*/replaced-*")
    assert pq.read_table(kept) == before


@pytest.mark.parametrize(
    ("wrong", "right", "cause"),
    [
        ("data: nowhere", "data: customers", "nothing at"),
        ("name: frod", "name: fraud", "Did you mean fraud"),
        ("sorces:", "sources:", "Did you mean models.0.sources"),
        ("epoch: 1", "epochs: 1", "Did you mean models.1.retrain.train.epochs"),
        ("to: out/dashcam", "to: out/fraud", "Two results go to"),
    ],
)
def test_a_dry_run_finds_mistakes_and_writes_nothing(night, wrong, right, cause):
    assert [entry["errors"] for entry in night(dry_run=True)["models"]] == [[], []]
    with pytest.raises(UsageError, match=cause):
        night(dry_run=True, config=CONFIG.replace(right, wrong))
    assert not Path("cache").exists()
    assert not Path("out").exists()


def test_a_cache_whose_import_failed_is_scored_by_no_model(night):
    night(1)
    with pytest.raises(UsageError, match="2 of 3 models"):
        night(3, config=CONFIG + "  - {name: dashcam, cache: cache, to: out/shadow}\n")
    assert not Path("out/shadow").exists()


def test_retraining_needs_rows_to_judge_on(night):
    with pytest.raises(UsageError, match="give promote_on"):
        night(config=CONFIG.replace("retrain: {", "retrain: {val: customers, "))


def test_a_past_night_whose_data_has_changed_keeps_its_scores(night, tmp_path):
    night(1)
    night(1)
    assert not list(tmp_path.rglob("replaced-*"))
    night(2)
    night(1)
    [kept] = tmp_path.glob(".riskheads/nights/2020-01-01/*/replaced-*")
    assert len(pq.read_table(kept)) == 8


def test_each_run_of_a_night_keeps_its_summary(night, tmp_path):
    summaries = {night()["summary"], night()["summary"]}
    assert len(summaries) == 2
    assert set(map(str, tmp_path.glob(".riskheads/nights/*/summary-*"))) == summaries


def test_a_published_night_promotes_nothing_that_could_not_publish_it(session, night, monkeypatch):
    night(2)
    monkeypatch.setenv("RISKHEADS_TODAY", "2020-01-02")
    better = register(
        session, "probability", knowing_weights(2), "fraud", trained_on=write(Path("past.parquet"), customers(first=60))
    )
    monkeypatch.setattr(
        training, "train", lambda *_: TrainResult(**better.as_params(), run_id=None)
    )  # the system tests train, on Ray
    for replace, version in ((False, 1), (False, 1), (True, 2)):
        fraud = night(2, replace)["models"][1]
        assert (fraud["retrain"]["promoted"], fraud["score"]["model_version"]) == (replace, version)


def test_a_past_night_says_why_a_new_model_is_not_trained(night):
    config = "models: [{name: new, head: probability, data: customers, to: out, retrain: true}]"
    with pytest.raises(UsageError, match="no champion, and a past night is never retrained"):
        night(config=config)


def test_keywords_may_be_in_any_letter_case(tmp_path):
    entry = "head: Danger, dtype: BF16, precision: FP32, on_drift: Block, retrain: {train: {class_weights: Balanced}}"
    for name, text in (("typed", entry), ("clean", entry.lower())):
        (tmp_path / name).write_text(f"models: [{{name: a, data: b, to: c, {text}}}]")
    assert NightlyConfig.read(tmp_path / "typed") == NightlyConfig.read(tmp_path / "clean")
