from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import riskheads
from heads.alerts import Alerts
from pipelines import DataError, UsageError
from tests.footage import alerting_model, alerts_by_hand, cut_by_hand, published_alerts, save_npz, video
from tests.mishaps import interrupted_at
from tests.support import as_table, clips, customers, names_in, register, write

VIDEOS = [video("a", 200), video("b", 150), video("c", 3)]


@given(
    st.dictionaries(st.tuples(st.integers(0, 2), st.integers(0, 40)), st.integers(0, 5)), st.sampled_from([0, 0.3, 5])
)
def test_rows_in_any_order_make_the_alerts_that_a_loop_finds(flagged, cooldown):
    videos, tenths = np.array(list(flagged), int).reshape(-1, 2).T
    times, scores = tenths * 0.1, np.array(list(flagged.values()))
    rows = pa.table({"video_id": videos, "time": times, "danger": scores, "band": ["alert"] * len(times)})
    alerts = Alerts.of(videos, times, scores, cooldown)
    found = zip(videos[alerts.first], times[alerts.first], times[alerts.last], times[alerts.peak], strict=True)
    expected = alerts_by_hand(rows, cooldown)
    assert list(found) == [(one["video_id"], one["start"], one["end"], one["peak_time"]) for one in expected]


def test_windows_and_shuffled_clips_give_the_same_alerts(session):
    model = str(alerting_model(session, cooldown=1))
    result = riskheads.score(model, save_npz("npz", VIDEOS), to="scores", alerts="alerts", precision="fp32")
    expected = alerts_by_hand(pq.read_table("scores"), 1)
    assert published_alerts(result.alerts) == expected
    assert 5 < result.alert_count == len(expected) < result.bands["alert"]
    assert pq.read_table("alerts").column_names[:6] == ["video_id", "start", "end", "peak", "peak_time", "hazard"]
    rows = as_table(cut_by_hand(VIDEOS, 4, 1))
    for index, part in enumerate(np.array_split(np.random.default_rng(0).permutation(len(rows)), 3)):
        write(Path(f"clips/{index}.parquet"), rows.take(part))
    riskheads.score(model, "clips", to="scores", alerts="alerts", precision="fp32")
    assert published_alerts("alerts") == [pytest.approx(alert, abs=1e-5) for alert in expected]


def test_a_quiet_night_replaces_the_alerts_with_none(session):
    save_npz("npz", VIDEOS)
    for options, some in (({}, True), ({"alert_from": 2}, False)):
        result = riskheads.score(str(alerting_model(session, **options)), "npz", to="scores", alerts="alerts.parquet")
        assert bool(result.alert_count) == bool(len(pq.read_table("alerts.parquet"))) == some
    assert pq.read_schema("alerts.parquet").field("start").type == pa.float64()


def test_an_interrupted_run_leaves_whole_files_and_never_new_scores_without_their_alerts(session):
    old, new = (str(alerting_model(session, seed=seed)) for seed in (0, 1))
    seen = set()
    for write_number in range(1, 12):
        riskheads.score(old, save_npz("npz", VIDEOS), to="scores", alerts="alerts")
        with interrupted_at(write_number):
            riskheads.score(new, "npz", to="scores", alerts="alerts")
        assert (names_in("scores"), names_in("alerts")) == (["scores.parquet"], ["alerts.parquet"])
        seen.add(tuple(pq.read_table(out)["model_version"][0].as_py() for out in ("scores", "alerts")))
    assert seen == {(1, 1), (1, 2), (2, 2)}


def test_alerts_that_cannot_be_made_or_placed_are_refused_and_nothing_is_published(session):
    model, of_clips = str(alerting_model(session)), str(register(session, "danger"))
    untimed = write(Path("mixed/b.parquet"), clips(4))
    write(Path("mixed/a.parquet"), cut_by_hand(VIDEOS, 4, 9))
    write(Path("theirs/alerts.parquet"), {"mine": [1]})
    for camera in ("north", "south"):
        save_npz(f"cameras/{camera}", VIDEOS[2:])
    fraud = str(register(session, "probability", name="fraud"))
    for name, data, alerts, error, cause in [
        (model, "mixed", "alerts", DataError, "Clip clip-000000 has no video_id or no time"),
        (model, "cameras", "alerts", DataError, "Two videos are called c"),
        (of_clips, untimed, "alerts", UsageError, "no column frame_time"),
        (model, "mixed/a.parquet", "scores", UsageError, "overlaps the scores'"),
        (model, "mixed/a.parquet", "scores/alerts.parquet", UsageError, "overlaps the scores'"),
        (model, "mixed/a.parquet", "theirs", UsageError, "not a file of alerts that riskheads wrote"),
        (model, "mixed/a.parquet", "alerts.csv", UsageError, "Alerts are Parquet"),
        (fraud, write(Path("customers.parquet"), customers()), "alerts", UsageError, "has no alerts"),
    ]:
        with pytest.raises(error, match=cause):
            riskheads.score(name, data, to="scores", alerts=alerts)
    assert not [*Path().glob("scores/*"), *Path().glob("alerts/*")]


def test_each_night_gets_its_own_alerts(session):
    riskheads.promote(str(alerting_model(session)), force=True)
    config = "models: [{name: model, sources: 'in/{date}', cache: 'cache/{date}', to: out, alerts: alerts, stride: 2}]"
    Path("nightly.yaml").write_text(config)
    for day, one in zip(("2020-01-01", "2020-01-02"), VIDEOS, strict=False):
        save_npz(f"in/{day}", [one])
        night = riskheads.nightly("nightly.yaml", date=day)
        scores = pq.read_table(f"out/date={day}")
        assert len(scores) == len(one["frame_time"]) // 2
        assert published_alerts(f"alerts/date={day}") == alerts_by_hand(scores, 5) != []
        assert f"{night.models[0].score.alert_count} alerts" in Path(night.summary).read_text()
