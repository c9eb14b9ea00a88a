"""What `evaluate` says of bands and slices, and what the gate makes of bands."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import precision_score, recall_score

import riskheads
from tests.support import CLASSES, customers, knowing_weights, register, write

NEVER, ALWAYS = {"likely": 2, "ambiguous": 0.5}, {"likely": 0, "ambiguous": 0.5}


@pytest.fixture
def rows(session):
    rng = np.random.default_rng(0)
    rows = customers(1000) | {"income": np.where(np.arange(1000) < 10, np.nan, rng.lognormal(10, 1, 1000))}
    rows["tiny"] = np.where(np.arange(1000) < 12, "few", "many")
    write(Path("in.parquet"), rows)
    return rows


def model(session, strength=2, **settings):
    return str(register(session, "probability", knowing_weights(strength), **settings))


def test_bands_lift_and_slices_are_those_of_the_published_scores(session, rows):
    name = model(session, cut_offs={"likely": 0.8, "ambiguous": 0.5})
    published = pq.read_table(riskheads.score(name, "in.parquet", to="out").scores)
    bands, labels, score = published["band"].to_numpy(), np.array(rows["label"]), published["score"].to_numpy()
    result = riskheads.evaluate(name, "in.parquet", by="income")
    for band, found in result.band_quality.items():
        expected = [measure(labels == band, bands == band) for measure in (precision_score, recall_score)]
        assert [found.rows, found.precision, found.recall] == pytest.approx([(bands == band).sum(), *expected])
        assert sum(result.confusion[label][band] for label in CLASSES) == found.rows
    [tenth] = [lift for lift in result.lift if lift.budget == 0.1]
    top = labels[np.argsort(-score)[:100]] == "likely"
    assert (tenth.rows, tenth.lift) == (100, pytest.approx(top.mean() / (labels == "likely").mean()))

    assert [one.rows for one in result.slices.values()] == [198] * 5 + [10]
    poorest = np.argsort(rows["income"])[:198]
    found, calm = next(iter(result.slices.values())), labels[poorest] != "likely"
    flagged = bands[poorest] == "likely"
    assert (found.positives, found.flag_rate, found.false_positive_rate) == (
        (~calm).sum(),
        flagged.mean(),
        flagged[calm].mean(),
    )


def test_a_handful_of_positives_gets_no_interval(session, rows):
    slices = riskheads.evaluate(model(session), "in.parquet", by="tiny").slices
    few, many = slices["few"], slices["many"]
    assert (0 < few.positives < 10, few.groups, few.details["auroc"].low) == (True, 12, None)
    assert many.details["auroc"].low < many.metrics["auroc"]


@pytest.mark.parametrize(("cut_offs", "message"), [(NEVER, "flags none"), (ALWAYS, "flags nearly everything")])
def test_a_first_champion_must_flag_something_and_not_everything(session, rows, cut_offs, message):
    with pytest.raises(riskheads.PromotionRefused, match=f"likely band {message}"):
        riskheads.promote(model(session, cut_offs=cut_offs), on="in.parquet", unseen=True)


def test_a_better_model_is_refused_if_its_bands_are_clearly_worse(session, rows):
    riskheads.promote(model(session, 0.5), force=True)
    cases = {"flags none": NEVER, r"is clearly worse: it catches \d+%": {"likely": 0.97, "ambiguous": 0.5}}
    for message, cut_offs in cases.items():
        with pytest.raises(riskheads.PromotionRefused, match=message) as refusal:
            riskheads.promote(model(session, cut_offs=cut_offs), on="in.parquet", unseen=True)
        assert refusal.value.result.evidence.confidence > 0.99
    assert riskheads.promote(
        model(session, cut_offs={"likely": 0.5, "ambiguous": 0.5}), on="in.parquet", unseen=True
    ).promoted
