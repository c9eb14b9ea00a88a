"""What a second import, or a second writer, does to the rows that a cache has."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import pytest
from deltalake import DeltaTable, write_deltalake

from pipelines import CacheWriter, DataError, RiskheadsError, UsageError
from pipelines.features.discovery import discover
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import Reader
from pipelines.features.specs import make_spec
from pipelines.importing import driver as importing
from pipelines.storage.location import DAY
from tests.mishaps import clock_off_by
from tests.support import as_table, at, clips, forget, import_, read, write
from tests.telling import columns_of, pairs, valued, write_values

FIRST, CORRECTED, OTHERS = valued(range(6)), valued(range(6), 2.0), valued(range(10, 14), 3.0)


@pytest.fixture
def bring_in(session):
    def run(source="in", **options):
        result = import_(session, "probability", source, "cache", **options)
        return tuple(result[f"rows_{kind}"] for kind in ("imported", "retired", "replaced", "repeated"))

    return run


def cached():
    reader = Reader(make_spec("probability", {}), ReadOptions())
    batches = [rows for shard in discover([at("cache")]).shards for rows in reader.rows(shard)]
    ids = [int(key) for rows in batches for key in rows.table["customer_id"].to_pylist()]
    return sorted(zip(ids, [value for rows in batches for value in rows.features[:, 2].tolist()], strict=True))


def test_a_corrected_copy_replaces_its_deleted_original_whole(bring_in):
    write_values("old/a.parquet", FIRST)
    shutil.copytree("old", "new")
    assert (bring_in("old"), bring_in("new")) == ((6, 0, 0, 0), (0, 0, 0, 0))
    shutil.rmtree("old")
    write_values("new/a.parquet", valued(range(4), 2.0))
    assert (bring_in("new"), cached()) == ((4, 6, 4, 0), pairs(valued(range(4), 2.0)))


def test_a_rerun_under_new_names_replaces_by_key_whatever_the_type_of_id(bring_in):
    write_values("in/part-aaaa.parquet", FIRST)
    bring_in()
    Path("in/part-aaaa.parquet").unlink()
    write_values("in/part-bbbb.parquet", valued(["1", "3", "20"], 2.0))
    assert (bring_in(), cached()) == ((3, 2, 2, 0), pairs(FIRST | valued([1, 3, 20], 2.0)))


def test_rows_repeat_while_both_files_exist_and_stop_once_the_earlier_goes(bring_in):
    write_values("in/a.parquet", FIRST)
    bring_in()
    write_values("in/b.parquet", CORRECTED)
    assert (bring_in(), cached()) == ((6, 0, 0, 6), pairs(FIRST, CORRECTED))
    Path("in/a.parquet").unlink()
    assert (bring_in(), cached()) == ((0, 6, 6, 0), pairs(CORRECTED))


def test_a_deleted_correction_never_loses_to_the_file_that_it_corrected(bring_in):
    write_values("in/a.parquet", FIRST)
    bring_in()
    correction = write_values("in/b.parquet", CORRECTED)
    bring_in()
    correction.unlink()
    os.utime("in/a.parquet")
    assert (bring_in(), cached()) == ((0, 0, 0, 0), pairs(FIRST, CORRECTED))
    Path("in/a.parquet").rename("in/c.parquet")
    assert (bring_in(), cached()) == ((0, 0, 0, 0), pairs(FIRST, CORRECTED))


def test_copies_that_are_both_gone_still_count_once(bring_in):
    for run in (1, 2):
        write_values(f"in/run={run}/a.parquet", FIRST)
    bring_in()
    shutil.move("in", "archive")
    write_values("in/b.parquet", valued([0], 2.0))
    assert (bring_in(), cached()) == ((1, 1, 1, 0), pairs(FIRST | {0: 2.0}))
    assert (bring_in("archive"), cached()) == ((1, 0, 0, 1), pairs(FIRST, {0: 2.0}))


def test_a_refused_night_is_not_hidden_by_those_that_follow(bring_in):
    bad = write_values("in/1.parquet", FIRST | {9: float("nan")})
    for night in (2, 3):
        with pytest.raises(DataError, match="1 of 7 rows"):
            bring_in()
        write_values(f"in/{night}.parquet", valued(range(1000 * night, 1000 * night + 500)))
    write_values(bad, FIRST)
    assert bring_in()[0] == 1006


def test_clips_numbered_within_their_videos_do_not_replace_each_other(session):
    for video in "ab":
        file = write(Path(f"{video}.parquet"), clips(4) | {"video_id": [video] * 4})
        import_(session, "danger", file, "cache")
        file.unlink()
    assert read("danger", "cache")[0]["video_id"].to_pylist() == list("aaaabbbb")


def test_the_rest_of_a_partly_replaced_file_keeps_its_frames(session):
    rows = as_table(clips(6)).to_pydict()
    for name in ("belief_content", "valid_frames", "tta"):
        rows[name] = [frames[: 3 + index] for index, frames in enumerate(rows[name])]
    import_(session, "danger", first := write(Path("a.parquet"), rows), "cache")
    table, features, _ = read("danger", "cache")
    first.unlink()
    import_(session, "danger", write(Path("b.parquet"), clips(2, first=4)), "cache")
    found = read("danger", "cache")
    assert (found[0][:4], found[1][0].tolist()) == (table[:4], features[:4, :6].tolist())


@pytest.mark.parametrize(
    ("meaning", "counts", "rows"), [("add", (4, 0, 0, 0), [FIRST, OTHERS]), ("replace", (4, 6, 0, 0), [OTHERS])]
)
def test_a_file_overwritten_with_other_rows_waits_for_the_users_word(bring_in, meaning, counts, rows):
    write_values("in/a.parquet", FIRST)
    bring_in()
    write_values("in/a.parquet", OTHERS)
    with pytest.raises(DataError, match=r"shares no key with the 6 rows.*\n.*--on-overwrite add"):
        bring_in()
    assert cached() == pairs(FIRST)
    assert (bring_in(on_overwrite=meaning), bring_in(), cached()) == (counts, (0, 0, 0, 0), pairs(*rows))


def test_adding_keeps_the_earlier_rows_that_did_not_come_again(bring_in):
    for values in (FIRST, valued([5, 6], 2.0), valued([6, 7], 3.0)):
        write_values("in/a.parquet", values)
        bring_in(on_overwrite="add")
    assert cached() == pairs(FIRST | {5: 2.0, 6: 3.0, 7: 3.0})


def test_rows_that_change_files_are_no_overwrite(bring_in):
    for one, other in ((FIRST, OTHERS), (valued(OTHERS, 4.0), CORRECTED)):
        write_values("in/0.parquet", one)
        write_values("in/1.parquet", other)
        counts = bring_in()
    assert (counts, cached()) == ((10, 10, 10, 0), pairs(CORRECTED, valued(OTHERS, 4.0)))


def test_a_cache_follows_a_delta_table(bring_in):
    write_deltalake("in", as_table(columns_of(FIRST)))
    bring_in()
    write_deltalake("in", as_table(columns_of(OTHERS)), mode="append")
    assert bring_in() == (4, 0, 0, 0)
    DeltaTable("in").delete("customer_id = 11")
    assert bring_in() == (3, 4, 3, 0)
    write_deltalake("in", as_table(columns_of(valued([99]))), mode="overwrite")
    with pytest.raises(DataError, match="shares no key"):
        bring_in()
    assert (bring_in(on_overwrite="replace"), cached()) == ((1, 9, 0, 0), [(99, 1.0)])


def test_a_slow_import_does_not_undo_a_later_one(session, bring_in, monkeypatch):
    write_values("in/a.parquet", FIRST)
    settle = importing.enforce_reject_limit

    def overtake(*arguments):
        monkeypatch.setattr(importing, "enforce_reject_limit", settle)
        write_values("in/a.parquet", CORRECTED)
        bring_in()

    monkeypatch.setattr(importing, "enforce_reject_limit", overtake)
    with pytest.raises(DataError, match="changed while"):
        bring_in()
    assert cached() == pairs(CORRECTED)


def test_a_forgotten_source_stays_out_until_it_changes(bring_in):
    write_values("in/day1/a.parquet", FIRST)
    write_values("in/day10/a.parquet", OTHERS)
    bring_in()
    assert (forget("cache", "in/day1")["rows_retired"], bring_in(), cached()) == (6, (0, 0, 0, 0), pairs(OTHERS))
    with pytest.raises(UsageError, match="has no source in/day2"):
        forget("cache", "in/day2")
    shutil.copytree("in/day1", "in/again")
    assert (bring_in(), cached()) == ((0, 0, 0, 0), pairs(OTHERS))
    write_values("in/day1/a.parquet", CORRECTED)
    assert (bring_in(), cached()) == ((6, 0, 0, 0), pairs(CORRECTED, OTHERS))


def test_a_writer_whose_clock_is_ahead_spares_anothers_open_file(session):
    with CacheWriter("cache", "probability", source="slow") as slow:
        slow.write(**columns_of(FIRST))
        with clock_off_by(9 * DAY), CacheWriter("cache", "probability", source="ahead") as ahead:
            ahead.write(**columns_of(OTHERS))
    assert cached() == pairs(FIRST, OTHERS)


def test_an_old_cache_is_swept_by_its_next_commit(session):
    for values in (FIRST, CORRECTED):
        with CacheWriter("cache", "probability", source="a") as writer:
            writer.write(**columns_of(values))
    for file in Path("cache").rglob("*"):
        os.utime(file, (time.time() - 9 * DAY,) * 2)
    with CacheWriter("cache", "probability", source="b") as writer:
        writer.write(**columns_of(OTHERS))
    assert (len(list(Path("cache").glob("rows-*"))), cached()) == (2, pairs(CORRECTED, OTHERS))


def test_a_writer_whose_files_were_deleted_commits_nothing(session):
    writer = CacheWriter("cache", "probability")
    writer.write(**columns_of(FIRST))
    writer.write(**columns_of(OTHERS), region="north")  # other columns start another file
    next(Path("cache").glob("rows-*")).unlink()
    with pytest.raises(RiskheadsError, match="deleted before the commit"):
        writer.close()


def test_numbers_replace_the_same_ids_with_leading_zeros(bring_in):
    first = write_values("in/a.parquet", valued(["00417", "00418"]))
    bring_in()
    first.unlink()
    write_values("in/b.parquet", valued([417, 418], 2.0))
    assert (bring_in(), cached()) == ((2, 2, 2, 0), [(417, 2.0), (418, 2.0)])


def test_a_retry_adds_nothing_however_it_is_batched_and_a_failed_write_retires_nothing(session):
    for batches in ([FIRST], [valued(range(2)), valued(range(2, 6))]):
        with CacheWriter("cache", "probability") as writer:
            for values in batches:
                writer.write(**columns_of(values))
    for values in (OTHERS, valued(OTHERS, float("nan"))):
        with CacheWriter("cache", "probability", source="a") as writer, suppress(DataError):
            writer.write(**columns_of(values))
    assert cached() == pairs(FIRST, OTHERS)
