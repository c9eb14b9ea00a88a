"""The functions of `riskheads`, as a user's program calls them."""

import pickle
import shutil
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
import typer.main

import riskheads
from pipelines.cli.main import app
from tests.processes import free_port
from tests.support import command, customers, knowing_weights, write


@pytest.fixture
def champion(session):
    write(Path("in/a.parquet"), customers(300) | {"region": ["<b>$5</b>", "south"] * 150})
    safetensors.torch.save_file(knowing_weights(1), "weights.safetensors")
    riskheads.register("probability", "weights.safetensors", name="fraud")
    return riskheads.promote("fraud", on="in", unseen=True)


def test_there_is_a_function_for_each_command_with_its_arguments():
    commands = typer.main.get_command(app).commands
    assert {"import_features" if name == "import" else name for name in commands} <= set(riskheads.__all__)
    assert [name for name in riskheads.__all__ if not callable(getattr(riskheads, name))] == []


def test_importing_it_loads_neither_torch_nor_ray_nor_mlflow():
    loaded = "import sys, riskheads; print({'torch', 'ray', 'mlflow', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", loaded], text=True) == "set()\n"


def test_a_result_has_the_keys_and_values_that_its_command_prints(champion):
    def without_run(values):
        return {key: value for key, value in values.items() if key not in ("run_id", "report")}

    results = {
        ("evaluate", "fraud", "in", "--by=region", "--top-k=7"): riskheads.evaluate(
            "fraud", "in", by="region", top_k=7
        ),
        ("models",): riskheads.models(),
    }
    for arguments, result in reversed(results.items()):
        printed = command(*arguments)
        assert without_run(result.to_dict()) == without_run(printed)
        assert all(hasattr(result, key) for key in printed)


def test_calls_follow_one_another_from_import_to_rollback(champion, training_without_ray):
    imported = riskheads.import_features("probability", Path("in").glob("*.parquet"), to=Path("cache"), backbone="ours")
    assert (imported.rows_imported, riskheads.inspect("cache").features[0].shape) == (300, [16])
    Path("train.yaml").write_text("train: {epochs: 9, seed: 3}")
    settings = {"train.epochs": 2, "head": {"mlp_hidden": 4}}
    trained = riskheads.train("probability", "cache", name="fraud", config="train.yaml", settings=settings)
    assert (trained.model, trained.epochs, settings["head"]) == ("fraud/2", 2, {"mlp_hidden": 4})
    with pytest.raises(riskheads.PromotionRefused) as refusal:
        riskheads.promote("fraud", on="cache")
    assert refusal.value.result.evidence.challenger > refusal.value.result.evidence.incumbent
    assert riskheads.promote(trained.model, force=True).previous_version == 1
    scored = riskheads.score("fraud", "cache", to="out", keep="region")
    assert (scored.rows_in, scored.drift.status, scored.drift["status"]) == (300, "ok", "ok")
    assert pq.read_table(scored.scores).column_names[-1] == "region"
    assert pickle.loads(pickle.dumps(scored)) == scored
    assert riskheads.rollback("fraud", to=1).model == "fraud/1"
    Path("night.yaml").write_text("models: [{name: fraud, sources: in, cache: cache, backbone: ours, to: nights}]")
    [night] = riskheads.nightly("night.yaml", date=date(2020, 1, 2)).models
    assert (night.import_.sources_unchanged, night["import"]["rows_in"], night.retrain) == (1, 0, None)
    assert riskheads.forget("cache", source="in").rows_retired == 300


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"on_drift": "blok"}, "on_drift: Input should be 'warn' or 'block'"),
        ({"max_rejects": 5}, "max_rejects: Input should be less than or equal to 1"),
        ({"max_rejects": float("nan")}, "max_rejects"),
        ({"precision": "fp16"}, "precision"),
        ({"workers": 0}, "Workers can't be"),
        ({"shape": (8, 0)}, "The shape can't be"),
        ({"column": ["label=outcome"]}, "column"),
        ({"to": pd.DataFrame()}, r"not a DataFrame; .* load\(\).predict"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_published(champion, wrong, message):
    with pytest.raises(riskheads.UsageError, match=message):
        riskheads.score("fraud", "in", **{"to": "out"} | wrong)
    assert not Path("out").exists()


def test_a_table_in_a_notebook_keeps_users_text_as_text(champion):
    page = riskheads.evaluate("fraud", "in", by="region")._repr_html_()
    assert ("&lt;b&gt;$5&lt;/b&gt;" in page, "<b>" in page, page.count("<table>")) == (True, False, 7)


def test_a_traceback_shows_no_credentials(session, monkeypatch):
    secret = "hunter" + "2"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{secret}@127.0.0.1:{free_port()}/?token={secret}")
    with pytest.raises(riskheads.RiskheadsError, match="does not answer") as failure:
        riskheads.models()
    assert secret not in "".join(traceback.format_exception(failure.value)) + repr(failure.value)


def test_a_workspace_may_be_deleted_copied_and_moved_between_calls(champion):
    shutil.copytree(".riskheads", "copy")
    shutil.rmtree(".riskheads")
    assert riskheads.models().models == []
    assert riskheads.register("probability", "weights.safetensors", name="other").model == "other/1"
    assert riskheads.score("fraud", "in", to="out", workspace="copy").rows_scored == 300
    shutil.rmtree(".riskheads")
    Path("copy").rename(".riskheads")
    assert riskheads.score("fraud", "in", to="out").rows_reused == 300


def test_the_callers_default_dtype_changes_no_score(champion):
    expected = pq.read_table(riskheads.score("fraud", "in", to="out").scores)["score"]
    torch.set_default_dtype(torch.float64)
    try:
        published = pq.read_table(riskheads.score("fraud", "in", to="out", rescore=True, keep={"region"}).scores)
        predicted = riskheads.load("fraud").predict(pq.read_table("in"))
    finally:
        torch.set_default_dtype(torch.float32)
    assert published["score"] == expected
    assert predicted["score"].to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-6)


def test_each_call_gives_its_warnings_again(champion, capsys):
    Path("in/notes.txt").write_text("text")
    for _ in range(2):
        riskheads.score("fraud", "in", to="out")
        assert capsys.readouterr().err.count("passed over") == 1


def test_calls_on_several_threads_give_the_cores_back(champion):
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda n: riskheads.score("fraud", "in", to=f"out{n}", rescore=True), range(3)))
    after = torch.get_num_threads()
    torch.set_num_threads(before)
    assert ([result.rows_in for result in results], after) == ([300] * 3, 2)
