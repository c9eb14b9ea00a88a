"""What a night knows of the nights before it, and what a rollback knows of them all."""

import re
import shlex
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import riskheads
from tests.nights import champion, day, night_rows, scores_of
from tests.support import command, write

GROWING = "sources: in, cache: cache"


@pytest.fixture
def ordinary(session, team):
    champion(session)
    assert [team.night(number, rows=2000 + 50 * number).drift.drifted for number in range(3)] == [[]] * 3


def test_a_band_that_triples_is_said_in_words(team, ordinary):
    team.deliver(3)
    write(Path(f"in/{day(3)}/more.parquet"), night_rows(50, 400, mean=4)[0])
    drift = team.run(3).models[0].drift
    flagged = scores_of(3)["band"].to_pylist().count("fraud")
    assert drift.status == "drifted"
    assert re.fullmatch(rf"flagged {flagged}, usually \d\d\d to 2\d\d", *drift.findings)


def test_too_few_rows_block_until_accepted_and_then_stay_accepted(team, ordinary):
    with pytest.raises(riskheads.DataError, match=r"20 rows, usually 2,000 to 2,100\. Nothing was published"):
        team.night(3, "on_drift: block", rows=20)
    assert not Path(f"out/date={day(3)}").exists()
    for accept in (True, False):
        assert team.run(3, "on_drift: block", accept_drift=accept).models[0].drift.status == "accepted"


def test_a_bad_night_does_not_become_the_usual(team, ordinary):
    assert [team.night(number, rows=20).drift.drifted for number in (3, 4)] == [["volume"]] * 2
    assert team.night(5).drift.drifted == []


def test_quiet_weekends_and_a_lasting_change_become_the_usual(session, team):
    champion(session)
    sizes = [*([900] * 5 + [200] * 2) * 3, *[4000] * 10]
    alarms = [number for number, rows in enumerate(sizes) if "volume" in team.night(number, rows=rows).drift.drifted]
    assert alarms == [5, 6, 12, 13, *range(21, 29)]


@pytest.mark.parametrize("source", ["data: 'in/{date}'", "sources: 'in/{date}', cache: 'cache/{date}'", GROWING])
@pytest.mark.parametrize("changed", [None, "dates", "order"])
def test_an_earlier_file_delivered_again_is_noticed(session, team, source, changed):
    champion(session)
    for number in range(2):
        team.deliver(number), team.run(number, source=source)
    assert team.run(1, source=source).models[0].drift.drifted == []
    shutil.copytree(f"in/{day(1)}", f"in/{day(2)}")
    rows = pq.read_table(file := f"in/{day(2)}/part.parquet")
    if changed == "dates":
        pq.write_table(rows.set_column(1, "as_of", pa.repeat(day(2), len(rows))), file)
    if changed == "order":
        pq.write_table(rows[::-2], file), pq.write_table(rows[::2], f"in/{day(2)}/rest.parquet")
    assert team.run(2, source=source).models[0].drift.findings == [f"no row is new: they are those of {day(1)} again"]


def test_a_growing_cache_is_judged_by_its_new_rows(session, team):
    champion(session)
    found = []
    for number, rows in enumerate([20_000, 1000, 1100, 1050, 10]):
        team.deliver(number, rows=rows)
        found.append(team.run(number, source=GROWING).models[0].drift.findings)
    assert found == [[], [], [], [], ["10 new rows, usually 1,000 to 1,100"]]


def test_rollback_lists_the_withdrawn_versions_nights_and_its_commands_replace_them(session, team):
    champion(session), team.night(0)
    champion(session, slope=2), team.night(1), team.night(2), team.night(3)
    shutil.rmtree(f"out/date={day(3)}")
    result = riskheads.rollback("fraud")
    assert [(night.date, night.scores) for night in result.nights] == [
        (str(day(number)), str(Path(f"out/date={day(number)}/scores.parquet").resolve())) for number in (1, 2)
    ]
    assert result.nights[0].command in str(result)
    command(*shlex.split(result.nights[0].command)[1:])
    assert scores_of(1)["model_version"].unique().to_pylist() == [1]
    assert [night.date for night in riskheads.rollback("fraud", to=1).nights] == [str(day(2))]


def test_a_pinned_version_scores_and_a_past_night_says_what_its_model_had_seen(session, team, training_without_ray):
    champion(session)
    features, labels = night_rows(4, 300)
    write(Path("later.parquet"), features | labels)
    settings = {"train.epochs": 1, "head.classes": "ok,fraud"}
    riskheads.promote(
        riskheads.train("probability", "later.parquet", name="fraud", settings=settings).model, force=True
    )
    for number in (2, 6):
        team.deliver(number)
    assert f"trained on later rows, up to {day(4)}" in team.run(2, tonight=9).models[0].notes[0]
    assert team.run(6, tonight=9).models[0].notes == []
    assert team.run(2, "version: 1", tonight=9, replace=True).models[0].score.model_version == 1
    with pytest.raises(riskheads.UsageError, match="There is no fraud/7"):
        team.run(2, "version: 7", dry_run=True)


def test_replacing_a_growing_caches_nights_raises_no_alarm_and_leaves_other_models_alone(session, team):
    champion(session), champion(session, name="other")
    for number in range(6):
        if number == 3:
            champion(session, slope=1.1)
        team.deliver(number, rows=300)
        team.run(number, "on_drift: block}, {name: other, data: 'in/{date}', to: others", source=GROWING)
    champion(session, slope=2, name="other")
    for night in riskheads.rollback("fraud").nights:
        assert night.command.startswith(f"riskheads nightly {Path('nightly.yaml').resolve()} --only fraud --date ")
        riskheads.nightly("nightly.yaml", only="fraud", date=night.date, replace=True)
    assert [pq.read_table(out)["model_version"].unique().to_pylist() for out in ("out", "others")] == [[1], [1]]
    team.deliver(6, rows=300)
    assert team.run(6, "on_drift: block", source=GROWING).models[0].score.rows_new == 300
    with pytest.raises(riskheads.UsageError, match="Did you mean fraud"):
        riskheads.nightly("nightly.yaml", only="frod")
