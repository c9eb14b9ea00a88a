import csv
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
import torch

import riskheads
from heads.model import Model
from heads.reasons import Explainer
from pipelines.features.specs import make_spec
from tests.footage import alerting_model, video, write_videos
from tests.nights import champion, day, night_rows, scores_of
from tests.support import WIDTH, clips, command, customers, import_, knowing_weights, random_weights, register, write


def queue(model, data, **options):
    result = riskheads.review(str(model), data, to="queue.parquet", precision="fp32", **options)
    return pq.read_table("queue.parquet").to_pylist(), result


def adds_up(row, score):
    effects = sum(reason["effect"] for reason in row["reasons"]) + row["other_effects"]
    return effects == pytest.approx(row[score] - row["typical_score"], abs=1e-5)


@pytest.mark.parametrize("head", ["probability", "danger"])
def test_effects_are_the_gradients_integrated_through_the_whole_network(head):
    spec = make_spec(head, {"hidden": 16} if head == "danger" else {"mlp_hidden": 8}).with_width(WIDTH)
    model = Model(spec, random_weights(head))
    typical, positions, valid = torch.randn(WIDTH), 3 * torch.randn(6, WIDTH), torch.arange(6)[None] > 0
    found = Explainer(model, typical).explain(positions, {"valid_frames": valid})

    path = (typical + ((torch.arange(4000) + 0.5) / 4000)[:, None, None] * (positions - typical)).requires_grad_()
    network = model.head()
    scores = network(path, valid.expand(4000, -1))["clip"] if head == "danger" else network.score(network(path.mean(1)))
    expected = (torch.autograd.grad(scores.sum(), path)[0].mean(0) * (positions - typical)).sum(1).numpy()
    assert found.effects == pytest.approx(expected, abs=0.01 * float(np.abs(expected).sum()))
    assert found.effects.sum() == pytest.approx(found.score - found.typical_score)


def test_the_queue_is_the_top_of_the_published_scores_and_finds_a_planted_transaction(session):
    version = register(session, "probability", knowing_weights(0.5))
    for part in range(3):
        rows = customers(100, part, first=100 * part)
        rows["words"] = [[f"order {customer}/{at}" for at in range(6)] for customer in rows["customer_id"]]
        rows["tx_length"][77], rows["hidden_states"][77, 3, 0] = 4, 30
        rows["hidden_states"][:, 5, 0] = 100  # text, which is never scored
        rows["hidden_states"][5, 0, 0] = np.nan
        write(Path(f"in/{part}.parquet"), rows, row_group_size=20)
    found, result = queue(version, "in", top=12, describe="words", keep="label")
    riskheads.score(str(version), "in", to="out")
    top = pl.read_parquet("out").sort("score", descending=True).head(12)
    assert [(row["rank"], row["customer_id"], row["score"], row["band"]) for row in found] == list(
        zip(range(1, 13), top["customer_id"], top["score"], top["band"], strict=True)
    )
    assert (result.rows_with_reasons, result.rows_rejected, all(adds_up(row, "score") for row in found)) == (
        12,
        3,
        True,
    )
    assert {row["reasons"][0]["text"] for row in found[:3]} == {f"order {customer}/3" for customer in (77, 177, 277)}
    assert all(row["reasons"][0]["share"] > 0.7 for row in found[:3])
    assert max(reason["position"] for row in found for reason in row["reasons"]) < 5
    assert "order 177/3" in Path(result.report).read_text()


def test_pooled_rows_have_no_reasons_and_it_says_so(session):
    version = register(session, "probability")
    import_(session, "probability", write(Path("in.parquet"), customers()), "cache")
    write(Path("pooled.parquet"), {"customer_id": [1, 2], "pooled": np.ones((2, WIDTH), np.float32)})
    for data in ("cache", "pooled.parquet"):
        found, result = queue(version, data, top=5)
        assert ({len(row["reasons"]) for row in found}, "need hidden_states" in result.no_reasons) == ({0}, True)
    assert {row["label"] for row in queue(version, "cache", keep="label")[0]} == {"unlikely", "ambiguous", "likely"}


def test_rows_that_repeat_a_key_get_their_own_reasons(session):
    write(Path("in.parquet"), customers(8) | {"customer_id": [1] * 8})
    assert all(adds_up(row, "score") for row in queue(register(session, "probability"), "in.parquet")[0])


@pytest.mark.parametrize("cached", [False, True])
def test_danger_is_by_video_with_its_curve_and_finds_a_planted_frame(session, cached):
    version, videos = alerting_model(session, stride=2), [video(f"v{seed}", 40, seed) for seed in range(6)]
    head, frame = session.registry.download(version).model.head(), torch.zeros(WIDTH, requires_grad=True)
    optimiser = torch.optim.Adam([frame], 0.3)
    for _ in range(200):
        optimiser.zero_grad()
        (-head(torch.cat([torch.randn(32, 3, WIDTH), frame.expand(32, 1, -1)], 1))["clip_logit"].mean()).backward()
        optimiser.step()
    videos[4]["belief_content"][21] = frame.detach().numpy()
    data = write_videos("in.parquet", videos)
    if cached:
        data = riskheads.import_features("danger", data, to="cache", window=4, stride=2).cache
    found, result = queue(version, data, top=4)
    riskheads.score(str(version), data, to="out", precision="fp32")
    scores = pl.read_parquet("out")
    peaks = scores.group_by("video_id").agg(pl.max("danger")).sort("danger", descending=True).head(4)
    assert [(row["video_id"], row["danger"]) for row in found] == peaks.rows()
    assert (found[0]["video_id"], found[0]["reasons"][0]["position"]) == ("v4", 21)
    assert all(adds_up(row, "danger") for row in found)
    assert [tuple(point.values()) for point in found[0]["risk_curve"]] == scores.filter(video_id="v4")[
        "time", "danger"
    ].rows()
    assert Path(result.report).read_text().count("<polyline") == 4


def test_padding_is_never_a_reason(session):
    write(Path("in.parquet"), clips(40))
    found, _ = queue(register(session, "danger"), "in.parquet")
    assert (len(found), all(adds_up(row, "danger") for row in found)) == (10, True)
    assert all(reason["position"] >= int(row["clip_id"][5:]) % 3 for row in found for reason in row["reasons"])


def test_errors_are_the_worst_misses_and_false_alarms(session, team):
    champion(session), team.night(0, late=0)
    found, _ = queue("fraud", "in", labels="labels", errors=True, top=10)
    rows = pl.DataFrame(scores_of(0)).join(pl.read_parquet("labels"), "customer_id").sort("score")
    worst = pl.concat([rows.filter(label="fraud").head(5), rows.filter(label="ok").reverse().head(5)])
    assert [(row["customer_id"], row["label"]) for row in found] == worst["customer_id", "label"].rows()
    assert [row["error"] for row in found] == ["miss"] * 5 + ["false alarm"] * 5
    with pytest.raises(riskheads.DataError, match="has a label"):
        queue("fraud", "in", errors=True)


def test_the_earlier_band_is_from_the_night_before(session, team):
    champion(session)
    for number in range(3):
        rows = night_rows(number, 50 + number, mean=0)[0] | {"customer_id": list(range(50 + number))}
        write(Path(f"in/{day(number)}/part.parquet"), rows), team.run(number)
    before = {row["customer_id"]: (row["band"], row["score"]) for row in scores_of(0).to_pylist()}
    for previous in ("out", f"out/date={day(0)}"):
        found, _ = queue("fraud", f"in/{day(1)}", previous=previous)
        assert {row["customer_id"]: (row["previous_band"], row["previous_score"]) for row in found} == before | {
            50: (None, None)
        }
    with pytest.raises(riskheads.UsageError, match="no scores at"):
        queue("fraud", "in", previous="in")


def test_users_text_stays_text_in_the_csv_and_the_page(session):
    hostile = ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=1", " =1", "a;=1", 'b"\n=1', "<script>", "é"]
    rows = customers(10) | {"customer_id": hostile, "=note": hostile, "words": [[text] * 6 for text in hostile]}
    write(Path("in.parquet"), rows)
    register(session, "probability")
    result = command("review", "model/1", "in.parquet", "--to=queue.csv", "--describe=words", "--keep==note")
    for separator in ",;\t":
        with Path("queue.csv").open(encoding="utf-8-sig", newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
        formulas = [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]
        assert all(float(cell) < 0 for cell in formulas)
    assert "é" in pl.read_csv("queue.csv")["customer_id"]
    assert "<script>" not in Path(result["report"]).read_text()


def test_only_our_own_queue_is_replaced(session):
    version, data = register(session, "probability"), write(Path("in.parquet"), customers())
    for to in ("a.csv", "a.csv", "a.parquet", "a.parquet"):
        riskheads.review(str(version), data, to=to)
    pl.read_csv("a.csv").with_columns(verdict=pl.lit("fine")).write_csv("a.csv", line_terminator="\r\n")
    Path("b.html").write_text("mine")
    for to, cause in (
        ("a.csv", "no file but ours"),
        ("b.csv", "no file but ours"),
        ("a.xlsx", "which format"),
        (data, "features"),
    ):
        with pytest.raises(riskheads.UsageError, match=cause):
            riskheads.review(str(version), data, to=to)


def test_files_beside_their_cache_find_the_night_before_by_their_dates_or_are_refused(session, team):
    champion(session)
    for number in range(3):  # each is delivered on the day after its date
        write(Path(f"in/{number}.parquet"), night_rows(number, 20)[0] | {"customer_id": list(range(20))})
        team.run(number + 1, source="sources: in, cache: cache")
    assert queue("fraud", "in/1.parquet", previous="out")[1].previous.endswith(f"date={day(1)}/scores.parquet")
    pl.read_parquet("in/2.parquet").drop("as_of").write_parquet("undated.parquet")
    with pytest.raises(riskheads.UsageError, match="one night's folder"):
        queue("fraud", "undated.parquet", previous="out")
