from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss

import riskheads
from benchmarks import shadow as simulation
from pipelines.features.reader import Reader
from pipelines.scoring import worker
from pipelines.training import driver as training
from pipelines.training.results import TrainResult
from tests.nights import champion, day, night_rows, risk_model, scores_of
from tests.support import clips, random_weights, register, write

SHADOW = "labels: labels, shadow: true"


@pytest.fixture
def reads(monkeypatch):
    """How often each file's rows were read to the end."""
    counts, rows = Counter(), Reader.rows

    def counted(reader, shard):
        yield from rows(reader, shard)
        counts[shard.file.name] += 1

    monkeypatch.setattr(Reader, "rows", counted)
    return counts


def test_a_better_challenger_scores_unpublished_and_is_promoted_when_labels_prove_it(session, team, reads):
    champion(session, noise=1.0), risk_model(session)
    reads.clear()
    nights = [team.night(number, SHADOW, late=2) for number in range(2)]
    assert reads == {"part.parquet": 2}
    assert [(one.score.model_version, one.score.rows_scored, one.shadows) for one in nights] == [(1, 2000, [2])] * 2
    assert [file.name for file in Path("out").rglob("*.*")] == ["scores.parquet"] * 2
    assert "waiting for labels" in str(nights[1].monitor)

    promoted = team.night(2, SHADOW, late=2)
    assert (promoted.from_shadow.promoted, promoted.score.model_version, promoted.shadows) == (True, 2, [])
    evidence, truth = session.registry.moves("fraud")[-1].evidence, night_rows(0)[1]["label"] == "fraud"
    [aside] = Path(f".riskheads/nights/{day(0)}").rglob("shadow-v2.parquet")
    losses = [log_loss(truth, scores["score"]) for scores in (pq.read_table(aside), scores_of(0))]
    assert (evidence.shadow_nights, evidence.rows) == (1, 2000)
    assert [evidence.challenger, evidence.incumbent] == pytest.approx(losses, abs=1e-6)

    riskheads.rollback("fraud")
    riskheads.promote("fraud@champion", force=True)
    after = team.night(3, SHADOW, late=2)
    assert (after.score.model_version, "withdrawn" in after.from_shadow.verdict) == (1, True)


@pytest.mark.parametrize(("noise", "status"), [(-0.5, "not proven"), (1.5, "worse")])
def test_a_challenger_that_is_no_better_stays_in_the_shadow(session, team, noise, status):
    champion(session, noise=0.5), risk_model(session, noise=noise)
    last = [team.night(number, SHADOW, late=0) for number in range(4)][-1]
    assert (last.score.model_version, [(one.nights, one.status) for one in last.monitor.shadows]) == (1, [(4, status)])
    with pytest.raises(riskheads.PromotionRefused, match=r"with 97\.5% confidence"):
        riskheads.promote("fraud", shadow="out", labels="labels")


def test_rows_that_either_model_saw_are_no_evidence(session, team):
    champion(session, noise=1.0), risk_model(session, trained_on=team.deliver(0))
    team.run(0, "shadow: true"), team.label(0)
    with pytest.raises(riskheads.PromotionRefused, match="new to both"):
        riskheads.promote("fraud", shadow="out", labels="labels")
    team.night(1, "shadow: true", late=0)
    assert riskheads.promote("fraud", shadow="out", labels="labels").evidence.rows == 2000


def test_a_growing_cache_gives_each_row_once(session, team):
    champion(session, noise=0.5), risk_model(session, noise=-0.5)
    for number in range(3):
        team.deliver(number), team.label(number)
        result = team.run(number, SHADOW, source="sources: in, cache: cache").models[0]
    assert result.monitor.shadows[0].evidence.rows == 6000


def test_nightly_challengers_leave_one_on_trial_and_each_has_one_look_at_the_gate(session, team, monkeypatch):
    champion(session, noise=0.5)
    features, labels = night_rows(-5, 200)
    write(Path("gate.parquet"), features | labels)
    entry, latest = f"{SHADOW}, retrain: {{data: gate.parquet}}", []
    monkeypatch.setattr(training, "train", lambda *_: TrainResult(**latest[-1].as_params(), run_id=None))
    for number in range(3):
        latest.append(risk_model(session, noise=-0.5 - number / 100))
        night = team.night(number, entry)
        assert "97.5% confidence" in night.retrain.verdict
    assert night.shadows == [2, 4]
    assert team.night(3, entry).retrain.verdict == "fraud/4 is gathering evidence in the shadow."


def test_a_challenger_that_cannot_score_holds_back_nothing(session, team):
    champion(session)
    register(session, "probability", name="fraud")
    night = team.night(0, SHADOW)
    assert (night.score.published, night.shadows, "did not score in the shadow" in night.notes[0]) == (True, [], True)


@pytest.mark.parametrize("small_bytes", [0, worker.SMALL_BYTES])
def test_models_on_the_same_data_share_one_read_and_keep_their_own_limits(session, reads, monkeypatch, small_bytes):
    monkeypatch.setattr(worker, "SMALL_BYTES", small_bytes)
    for number in range(3):
        write(Path(f"in/{number}.parquet"), clips(30, number, first=30 * number))
    limits = {"a": {}, "b": {"max_frames": 7}, "c": {"trained_with": "valid_frames"}}
    versions = {
        name: register(session, "danger", random_weights("danger", ord(name)), name, **limits[name]) for name in limits
    }
    for name in versions:
        riskheads.promote(name, force=True)
    others = {"a": "keep: tta", "b": "max_rejects: 0.5", "c": ""}
    entries = [f"{{name: {name}, data: in, to: {name}, {other}}}" for name, other in others.items()]
    Path("nightly.yaml").write_text(f"models: [{', '.join(entries)}]")
    results = riskheads.nightly("nightly.yaml").models
    assert [(one.score.rows_scored, one.score.rows_rejected) for one in results] == [(90, 0), (60, 30), (90, 0)]
    if not small_bytes:
        assert set(reads.values()) == {1}
    for name, result in zip(versions, results, strict=True):
        riskheads.score(name, "in", to="alone", rescore=True, max_rejects=0.5, keep=["tta"] * (name == "a"))
        shared, alone = (pq.read_table(file, partitioning=None) for file in (result.score.scores, "alone"))
        assert (shared.column_names, shared["clip_id"]) == (alone.column_names, alone["clip_id"])
        assert shared["danger"].to_numpy() == pytest.approx(alone["danger"].to_numpy(), abs=1e-5)


def test_looking_every_night_promotes_no_more_equals_than_one_look():
    rng, world = np.random.default_rng(0), simulation.World(rows=60, base_logit=-1, same_customers=True)
    outcomes = [simulation.trial(world, rng) for _ in range(60)]
    ours, naive = (np.mean([one[way] for one in outcomes]) for way in ("ours", "that look every night"))
    assert ours <= 0.05 < naive


def test_a_night_whose_frauds_are_labelled_first_is_no_evidence_yet(session, team):
    champion(session), risk_model(session, slope=0.5)  # which is better only if frauds are common
    team.night(0, SHADOW, late=0)
    labels = pl.read_parquet("labels/0.parquet")
    pl.concat([labels.filter(label="fraud"), labels.filter(label="ok").head(150)]).write_parquet("labels/0.parquet")
    night = team.night(1, SHADOW)
    assert (night.score.model_version, night.monitor.shadows[0].evidence.rows) == (1, 0)


def test_nights_before_a_challengers_training_rows_are_no_evidence(session, team, training_without_ray):
    champion(session, noise=2.0)
    features, labels = night_rows(1, 500)
    write(Path("later.parquet"), features | labels)
    riskheads.train(
        "probability", "later.parquet", name="fraud", settings={"train.epochs": 1, "head.classes": "ok,fraud"}
    )
    for number in (0, 2):
        team.deliver(number), team.label(number)
        night = team.run(number, SHADOW, tonight=9).models[0]
    assert [(one.nights, one.evidence.shadow_nights) for one in night.monitor.shadows] == [(2, 1)]
