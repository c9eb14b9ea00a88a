"""Nights that are paused, killed, run twice at once, or follow a rollback."""

from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from pipelines.nightly.config import NightlyConfig
from pipelines.nightly.driver import nightly
from pipelines.promotion import driver as promoting
from pipelines.registry.model_ref import ModelRef
from pipelines.scoring import publishing
from pipelines.session import Session
from pipelines.storage.location import DAY
from tests.mishaps import clock_off_by, interrupted_at
from tests.support import at, customers, knowing_weights, register, write
from tests.telling import pairs, published, telling_model, valued, write_values

TODAY = date.today()
OUT = f"out/date={TODAY}"
ROWS = valued(range(200))


def night(entry="sources: in, cache: cache", replace=False, day=TODAY):
    config = NightlyConfig.model_validate(
        {"models": [{"name": "model", "to": "out"} | dict(p.split(": ") for p in entry.split(", "))]}
    )
    return nightly(Session(at(".riskheads")), config, Path.cwd(), day, replace, False)["models"][0]


@pytest.fixture
def two_champions(session):
    write_values("in/a.parquet", ROWS)
    for strength in (1, 2):
        promoting.promote(session, telling_model(session, strength), None)


@pytest.fixture
def while_scoring(monkeypatch):
    """Do something once, when a run has chosen its model and is about to publish."""

    def arrange(action):
        write_scores = publishing.write_scores

        def paused(*arguments):
            monkeypatch.setattr(publishing, "write_scores", write_scores)
            action()
            return write_scores(*arguments)

        monkeypatch.setattr(publishing, "write_scores", paused)

    return arrange


@pytest.mark.parametrize("skew", [0, -DAY])
def test_a_run_never_publishes_over_one_that_started_after_it(session, two_champions, while_scoring, skew):
    def roll_back_and_run():
        promoting.rollback(session, "model", None)
        with clock_off_by(skew):
            night()

    while_scoring(roll_back_and_run)
    assert not night()["score"]["published"]
    assert published(OUT, strength=1) == pairs(ROWS)
    [record] = Path(".riskheads/nights").rglob("published.json")
    assert '"model_version": 1' in record.read_text()


def test_a_champion_that_is_withdrawn_while_it_scores_publishes_nothing(session, two_champions, while_scoring):
    while_scoring(lambda: promoting.rollback(session, "model", None))
    assert (night()["score"]["model_version"], published(OUT, strength=1)) == (1, pairs(ROWS))


def test_two_first_nights_at_once_both_succeed(two_champions):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: night(), range(3)))
    assert [result["errors"] for result in results] == [[]] * 3
    assert published(OUT, strength=2) == pairs(ROWS)


@pytest.mark.parametrize("write_number", range(1, 10))
def test_a_first_night_that_is_killed_anywhere_loses_nothing(two_champions, write_number):
    write_values("in/a.parquet", ROWS | {999: np.nan})
    with interrupted_at(write_number):
        night()
    result = night()
    assert published(OUT, strength=2) == pairs(ROWS)
    assert pq.read_table(result["import"]["rejected"])["customer_id"].to_pylist() == [999]


def test_a_withdrawn_version_is_not_promoted_again_at_night(session, training_without_ray):
    write(Path("in/a.parquet"), customers(1500))
    promoting.promote(session, register(session, "probability", knowing_weights(0.01)), None)
    entry = "data: in, retrain: true"
    assert night(entry)["retrain"]["promoted"]
    promoting.rollback(session, "model", None)
    promoting.promote(session, session.registry.resolve(ModelRef.parse("model")), None)
    Path("in/a.parquet").touch()  # the same weights, as a new version
    retrained = night(entry, replace=True)["retrain"]
    assert (retrained["model_version"], retrained["promoted"]) == (3, False)
    assert "model/2 was withdrawn" in retrained["verdict"]
    write(Path("in/b.parquet"), customers(500, 1, first=1500))
    assert night(entry, replace=True)["retrain"]["promoted"]
