import shutil
import tarfile
from datetime import date, timedelta
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import riskheads
from pipelines import CacheWriter
from pipelines.features.cache import catalog
from pipelines.scoring import publishing, worker
from pipelines.storage.location import Location
from tests.footage import alerting_model, video, write_videos
from tests.mishaps import interrupted_at
from tests.nights import champion, day, night_rows, risk_model, scores_of
from tests.support import ROOT, clips, command, read, register, write

GONE = ["C100-00007", "C101-00011", "C101-00012"]
NIGHTLY = {"entry": "shadow: true, max_rejects: 0.1", "source": "sources: in, cache: cache"}


def ids_file(ids=GONE, column="customer_id"):
    Path("ids.csv").write_text("\n".join([column, *map(str, ids)]))
    return "ids.csv"


def cached(cache="cache", head="probability"):
    table, features, _ = read(head, cache)
    return dict(
        zip(table["clip_id" if head == "danger" else "customer_id"].to_pylist(), features.tolist(), strict=True)
    )


def holders(ids, *folders):
    """The files in which one of them can still be found, as bytes or in a Parquet column."""
    found = []
    for file in [file for folder in folders for file in Path(folder).rglob("*") if file.is_file()]:
        text = file.read_bytes()
        if file.suffix == ".parquet":
            table = pq.ParquetFile(file).read()
            text += str(
                table.select([name for name in table.column_names if name.endswith("_id")]).to_pydict()
            ).encode()
        found += [str(file) for one in ids if (one if isinstance(one, bytes) else one.encode()) in text]
    return found


@pytest.fixture
def nights(session, team):
    """A growing cache, with rejected rows, shadow scores and a replaced night. The first model has seen night 0."""
    champion(session, trained_on=team.deliver(0, rows=40)), risk_model(session, slope=2)
    team.run(0, **NIGHTLY)
    rows = night_rows(1, 40)[0]
    rows["pooled"][12] = np.nan
    write(Path(f"in/{day(1)}/part.parquet"), rows)
    team.run(1, **NIGHTLY)
    riskheads.promote("fraud", force=True)
    team.run(1, replace=True, **NIGHTLY)
    return cached()


PLACES = ("cache", ".riskheads", "out")


def test_ids_leave_everything_at_once_and_do_not_return(team, nights):
    secrets = [*GONE, *(np.float32(nights[one]).tobytes() for one in GONE[:2])]
    assert all(holders([secret], "cache") for secret in secrets)
    before = scores_of(1).to_pylist()
    result = command("forget", "cache", "--ids", ids_file(), "--scores", "out")
    assert holders(secrets, *PLACES) == []
    assert [result[key] for key in ("rows_retired", "ids_not_found", "published_rows_removed", "models")] == [
        2,
        1,
        3,
        ["fraud/1"],
    ]
    staying = {key: value for key, value in nights.items() if key not in GONE}
    assert (cached(), scores_of(1).to_pylist()) == (staying, [row for row in before if row["customer_id"] in staying])

    shutil.copy(f"in/{day(1)}/part.parquet", "in/copy.parquet")
    Path(f"in/{day(0)}/part.parquet").touch()
    write(Path("in/later.parquet"), night_rows(5, 2)[0] | {"customer_id": [GONE[0], "new"]})
    night = team.run(2, **NIGHTLY).models[0]
    assert (night.import_.rows_imported, night.import_.rows_forgotten, night.score.rows_repeated) == (1, 4, 0)
    with CacheWriter("cache", "probability") as writer:
        writer.write(**night_rows(6, 2)[0] | {"customer_id": [GONE[1], "newer"]})
    assert (writer.rows_written, cached().keys(), holders(GONE, *PLACES)) == (1, {*staying, "new", "newer"}, [])
    assert riskheads.monitor("out").nights[0].rows == 39


@pytest.mark.parametrize("how", ["ids", "source", "before"])
def test_after_a_kill_at_any_write_all_is_readable_and_the_same_command_finishes(nights, how, tmp_path):
    request = {"ids": ids_file(), "source": f"in/{day(0)}", "before": day(1)}
    gone = GONE if how == "ids" else [key for key in nights if key.startswith("C100")]
    staying = {key: value for key, value in nights.items() if key not in gone}
    for place in PLACES:
        shutil.copytree(place, f"saved/{place}")
    for write_number in count(1):
        finished = None
        with interrupted_at(write_number):
            finished = riskheads.forget("cache", scores="out", **{how: request[how]})
        assert cached() in (nights, staying)
        assert len(scores_of(1)) in (len(nights), len(staying))
        assert riskheads.forget("cache", scores="out", **{how: request[how]}).models == ["fraud/1"]
        assert (cached(), len(scores_of(1)), holders(gone, *PLACES)) == (staying, len(staying), [])
        if finished:
            break
        for place in PLACES:
            if place != ".riskheads":
                shutil.rmtree(place)
            shutil.copytree(f"saved/{place}", place, dirs_exist_ok=True, ignore=shutil.ignore_patterns("mlflow"))
    assert write_number > 8


@pytest.mark.parametrize(
    ("owner", "step"), [(worker.ScoreWorker, "run"), (worker.ShardScorer, "save"), (publishing, "write_scores")]
)
def test_a_reader_that_it_overtakes_starts_again_and_publishes_none_of_them(nights, monkeypatch, owner, step):
    original = getattr(owner, step)

    def overtaken(*arguments):
        monkeypatch.setattr(owner, step, original)
        riskheads.forget("cache", ids=ids_file(), scores="out")
        return original(*arguments)

    monkeypatch.setattr(owner, step, overtaken)
    assert riskheads.score("fraud", "cache", to="late", rescore=True).rows_in == len(nights) - 2
    assert holders(GONE, *PLACES, "late") == []


def test_a_writer_that_it_overtakes_commits_the_other_rows(nights):
    with CacheWriter("cache", "probability") as writer:
        writer.write(**night_rows(6, 2)[0] | {"customer_id": [GONE[0], "new"]})
        (abandoned := Path(f"cache/.riskheads-{'0' * 32}.tmp")).write_text(GONE[0])
        riskheads.forget("cache", ids=ids_file())
    assert ("new" in cached(), abandoned.exists(), holders(GONE, "cache")) == (True, False, [])


def test_a_bad_night_goes_and_its_corrected_rows_stay(session, team):
    champion(session)
    team.deliver(0, rows=30), team.run(0, **NIGHTLY)
    rows = night_rows(1, 30)[0]
    write(Path("in/bad.parquet"), rows), team.run(1, **NIGHTLY)
    write(Path("in/good.parquet"), {name: values[:10] for name, values in night_rows(1, 31)[0].items()})
    team.run(2, **NIGHTLY)
    assert riskheads.forget("cache", source="in/bad.parquet").published_rows_removed is None
    assert holders([rows["pooled"][3].tobytes()], "cache") == []
    assert riskheads.forget("cache", source="in/bad.parquet", scores="out").published_rows_removed == 40
    assert len(cached()) == 40 == team.run(2, **NIGHTLY).models[0].score.rows_in


def test_days_before_do_not_return_and_their_nights_leave_the_monitor(team, nights):
    assert riskheads.forget("cache", before=str(day(1)), scores="out").rows_retired == 40
    write(Path("in/old.parquet"), night_rows(-3, 5)[0])
    assert riskheads.import_features("probability", "in", to="cache").rows_forgotten == 5
    assert [night.date for night in riskheads.monitor("out").nights] == [str(day(1))]


def test_undated_rows_go_by_the_day_of_their_import_even_in_a_copy(session, monkeypatch):
    class LastWeek(date):
        today = classmethod(lambda cls: date.today() - timedelta(7))

    with monkeypatch.context() as patch:
        patch.setattr(catalog, "date", LastWeek)
        riskheads.import_features("danger", write(Path("in/a.parquet"), clips(8)), to="first")
    riskheads.import_features("danger", write(Path("in/b.parquet"), clips(4, first=8)), to="first")
    shutil.copytree("first", "cache", copy_function=shutil.copyfile)
    assert riskheads.forget("cache", ids=ids_file(["clip-000001"], "clip_id")).rows_retired == 1
    assert riskheads.forget("cache", before=date.today()).rows_retired == 7
    assert list(cached(head="danger")) == [f"clip-{number:06d}" for number in range(8, 12)]


def test_a_video_leaves_its_cache_scores_alerts_and_reports(session):
    version = str(alerting_model(session, cooldown=0.1))
    write_videos("in.parquet", [video(f"video-{seed}", 90, seed) for seed in range(3)])
    riskheads.import_features("danger", "in.parquet", to="cache", window=4)
    riskheads.score(version, "cache", to="out/scores", alerts="out/alerts")
    Path("events.csv").write_text("video_id,time_of_event\nvideo-1,\n")
    assert holders(["video-1"], Path(riskheads.evaluate(version, "cache", labels="events.csv").report).parent)
    before = cached(head="danger")
    with pytest.raises(riskheads.DataError, match="needs a column called video_id"):
        riskheads.forget("cache", ids=ids_file(["video-1-00003"], "clip_id"))
    assert riskheads.forget("cache", ids=ids_file(["video-1"], "Video ID"), scores="out").rows_retired == 90
    assert holders(["video-1"], *PLACES) == []
    assert cached(head="danger") == {key: value for key, value in before.items() if not key.startswith("video-1")}
    assert set(pq.read_table("out/alerts")["video_id"].to_pylist()) == {"video-0", "video-2"}
    assert riskheads.score(version, "cache", to="out/scores", alerts="out/alerts").published


def test_a_video_is_not_a_clip_with_the_same_number(session):
    write(Path("in.parquet"), clips(8) | {"clip_id": list(range(8)), "video_id": [0] * 4 + [1] * 4})
    riskheads.import_features("danger", "in.parquet", to="cache")
    riskheads.score(str(register(session, "danger", trained_on="in.parquet")), "cache", to="out")
    assert riskheads.forget("cache", ids=ids_file([1], "video_id"), scores="out").models == ["model/1"]
    assert list(cached(head="danger")) == [0, 1, 2, 3] == pq.read_table("out")["clip_id"].to_pylist()


@pytest.mark.parametrize(
    ("stored", "text", "left"),
    [
        ([7, 8], "customer_id\n007\n", [8]),
        ([7, 8], "\ufeffRequests of March\r\n\r\nname;Customer ID\r\nAnn;7.0\r\n;\r\n", [8]),
        (["007", "7"], "customer_id\n7\n", ["007"]),
        (["007", "8"], "customer_id\n7\n", "leading zeros"),
        ([7, 8], "7\n8\n", "needs a column called customer_id"),
        ([7, 8], "customer_id\n", "has no customer_id"),
        ([7, 8], "customer_id\n1.23457E+15\n", "lost digits"),
    ],
)
def test_ids_as_people_save_them(session, stored, text, left):
    riskheads.import_features(
        "probability", write(Path("in.parquet"), night_rows(0, 2)[0] | {"customer_id": stored}), to="cache"
    )
    Path("ids.csv").write_text(text)
    if isinstance(left, str):
        with pytest.raises(riskheads.DataError, match=left):
            riskheads.forget("cache", ids="ids.csv")
    else:
        riskheads.forget("cache", ids="ids.csv")
    assert list(cached()) == (stored if isinstance(left, str) else left)


def test_mistakes_are_refused_before_anything_changes(nights):
    write(Path("theirs/scores.parquet"), {"customer_id": GONE})
    wrong = [
        {},
        {"ids": ids_file(), "before": day(1)},
        {"before": "2999-01-01"},
        {"ids": "ids.csv", "workspace": "typo"},
    ]
    for options in (*wrong, *({"ids": "ids.csv", "scores": place} for place in ("theirs", "nowhere"))):
        with pytest.raises(riskheads.UsageError):
            riskheads.forget("cache", **options)
    assert cached() == nights


def test_a_killed_trainings_copy_of_the_rows_goes(session, nights, monkeypatch, training_without_ray):
    features, labels = night_rows(0, 40)
    write(Path("train.parquet"), features | labels)
    with monkeypatch.context() as patch:
        patch.setattr(Location, "delete_folder", lambda _: None)
        riskheads.train(
            "probability", "train.parquet", name="other", settings={"train.epochs": 1, "head.classes": "ok,fraud"}
        )
    assert holders(GONE, ".riskheads/training")
    riskheads.import_features("danger", write(Path("clips.parquet"), clips(8)), to=".riskheads/training/other/train")
    riskheads.forget("cache", ids=ids_file())
    assert (holders(GONE, ".riskheads"), len(cached(".riskheads/training/other/train", "danger"))) == ([], 8)


@pytest.mark.parametrize("archive", sorted(ROOT.glob("tests/formats/v*.tar.xz")), ids=lambda file: file.name)
@pytest.mark.parametrize("head", ["danger", "probability"])
def test_what_earlier_releases_stored_can_be_forgotten(archive, head, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(archive) as stored:
        stored.extractall(filter="data")
    before, column = cached(f"caches/{head}", head), "clip_id" if head == "danger" else "customer_id"
    gone = list(before)[::3]
    result = riskheads.forget(
        f"caches/{head}", ids=ids_file(gone, column), scores=f"scores/{head}", workspace="workspace"
    )
    assert (result.models, result.published_rows_removed) == ([f"{head}/1"], len(gone))
    assert cached(f"caches/{head}", head) == {key: value for key, value in before.items() if key not in gone}
    assert riskheads.score(head, f"caches/{head}", to=f"scores/{head}", workspace="workspace").rows_in == len(
        before
    ) - len(gone)


def test_a_forgotten_source_returns_neither_after_its_correction_nor_from_a_writer(session):
    bad, good = night_rows(0, 30)[0], night_rows(1, 5)[0]
    riskheads.import_features("probability", write(Path("in/a.parquet"), bad), to="cache")
    riskheads.forget("cache", source="in/a.parquet")
    riskheads.import_features("probability", write(Path("in/a.parquet"), good), to="cache")
    write(Path("in/retry.parquet"), bad), write(Path("in/more.parquet"), more := night_rows(2, 3)[0])
    assert riskheads.import_features("probability", "in", to="cache").rows_imported == 3
    for _ in range(2):
        with CacheWriter("cache", "probability", source="job") as writer:
            writer.write(**night_rows(3, 4)[0])
        if len(cached()) == 12:
            riskheads.forget("cache", source="job")
        assert sorted(cached()) == [*good["customer_id"], *more["customer_id"]]
    assert holders(["C100-", "C103-"], "cache") == []


def test_a_sources_rejected_rows_go_with_it_and_other_datas_stay(nights):
    rows = night_rows(-3, 10)[0]
    rows["pooled"][0] = np.nan
    others = riskheads.score("fraud", write(Path("other.parquet"), rows), to="other", max_rejects=0.5).rejected
    riskheads.forget("cache", before=day(0))
    riskheads.forget("cache", source=f"in/{day(1)}", scores="out")
    assert (holders(["C101-"], *PLACES), len(pq.read_table(others))) == ([], 1)


def test_scores_without_video_ids_lose_the_clips_of_videos_forgotten_earlier(session):
    riskheads.import_features("danger", write(Path("in.parquet"), clips(12)), to="cache")
    riskheads.score(str(register(session, "danger")), "cache", to="out")
    riskheads.forget("cache", ids=ids_file(["video-0"], "video_id"))
    assert (
        riskheads.forget("cache", ids=ids_file(["video-0", "video-1"], "video_id"), scores="out").published_rows_removed
        == 8
    )


def test_undated_scores_are_as_old_as_their_night(session, team):
    champion(session)
    for number in range(2):
        write(Path("in/part.parquet"), {"customer_id": [1, 2], "pooled": night_rows(number, 2)[0]["pooled"]})
        team.run(number, source="sources: in, cache: cache")
    assert riskheads.forget("cache", before=day(1), scores="out").rows_retired == 0
    assert [len(scores_of(number)) for number in range(2)] == [0, 2]


def test_a_summary_that_quotes_an_id_goes(team, nights):
    Path("labels/a.csv").write_text(f"customer_id,as_of,label\n{GONE[0]},{day(0)},ok\n{GONE[0]},{day(0)},fraud\n")
    with pytest.raises(riskheads.DataError, match=GONE[0]) as failure:
        team.run(1, "labels: labels, max_rejects: 0.1", source=NIGHTLY["source"])
    riskheads.forget("cache", ids=ids_file())
    assert not Path(failure.value.result.summary).exists()
    assert all(file.endswith(("mlflow.db", "-wal")) for file in holders(GONE, ".riskheads"))
