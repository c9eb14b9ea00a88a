import uuid
from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from pipelines.base.errors import DataError
from pipelines.features.read_options import ReadOptions
from pipelines.features.specs import make_spec
from pipelines.keys import row_keys
from pipelines.keys.dates import days
from pipelines.keys.seen import SeenRows
from pipelines.labels.label_table import LabelTable
from pipelines.labels.labelled import label_rows
from pipelines.training import split
from tests.support import as_table, at, write

SPEC, DANGER = make_spec("probability", {}), make_spec("danger", {})
DATES = [date(2026, 1, 13), date(2026, 2, 1), date(2026, 1, 13), date(2026, 1, 13)]
ROWS = pa.table({"customer_id": ["007", "007", "7", "8"], "as_of": DATES, "label": ["likely"] * 4})
CLEAN = "customer_id,as_of,label\n007,2026-01-13,likely\n007,2026-02-01,unlikely\n7,2026-01-13,ambiguous\n"


def labelled(tmp_path, text, rows=ROWS, spec=SPEC):
    (tmp_path / "labels.csv").write_text(text, newline="")
    return label_rows(spec, [("rows", rows)], LabelTable(at(tmp_path / "labels.csv"), spec, ReadOptions()))


def dates(first, second):
    return CLEAN.replace("2026-01-13", first).replace("2026-02-01", second)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n,,\n"),
        "Dispute review, Q1\n\n" + CLEAN,
        CLEAN.upper(),
        CLEAN.replace("customer_id,as_of", "Customer ID,As Of"),
        CLEAN.replace("\n", ',"a note, with\ntwo lines"\n').replace(',"a note, with\ntwo lines"', ",note", 1),
        CLEAN.replace("unlikely", "0").replace("ambiguous", "1.0"),
        CLEAN + "7,2026-01-13,Ambiguous\n8,2026-01-13,\n",
        dates("13/01/2026", "01/02/2026"),
        dates("1/13/26", "2/1/26"),
        dates("13.01.2026", "01.02.2026"),
        dates("13 Jan 2026", "1-Feb-2026"),
        dates("20260113", "2026/02/01 00:00:00"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    found = labelled(tmp_path, text)
    assert (found.positions.tolist(), found.targets["label"].tolist()) == ([0, 1, 2], [2, 0, 1])
    assert (found.rows_unlabelled, len(found.rejected)) == (1, 0)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (dates("03/01/2026", "01/02/2026"), "ambiguous date '03/01/2026'"),
        (dates("26-01-13", "26-02-01"), "which is the year"),
        (dates("soon", "2026-02-01"), "'soon', which is not a date"),
        (dates("Jan 2026", "2026-02-01"), "not a date"),
        (CLEAN + "7,2026-01-13,likely\n", "7 as of 2026-01-13 has conflicting labels"),
        (CLEAN.replace("2026", "2025"), "matches no row"),
        ("customer_id,label\n7,likely\n", "The data has as_of"),
        ("customer_id,as_of,label\n", "has no row with a customer_id"),
        ("who,what\n7,likely\n", r"needs a column of ids, such as customer_id, and one of labels \(label\)"),
        (CLEAN.replace(",unlikely", ',"unlikely'), "quote that is never closed, in row 2"),
        (CLEAN + "9,2026-01-13,likely,stray\n", "Expected 3 columns"),
    ],
)
def test_a_table_that_could_mislead_is_refused(tmp_path, text, cause):
    with pytest.raises(DataError, match=cause):
        labelled(tmp_path, text)


def test_numeric_ids_match_however_they_are_padded(tmp_path):
    found = labelled(tmp_path, "customer_id,label\n007,likely\n8.0,0\n", pa.table({"customer_id": [8, 7, 70]}))
    assert (found.positions.tolist(), found.targets["label"].tolist()) == ([0, 1], [0, 2])


def test_parquet_labels(tmp_path):
    table = LabelTable(at(write(tmp_path / "labels.parquet", ROWS[1:2])), SPEC, ReadOptions())
    assert label_rows(SPEC, [("rows", ROWS)], table).positions.tolist() == [1]


def test_an_unknown_label_is_rejected_and_a_null_one_skipped():
    found = label_rows(SPEC, [("file", ROWS.set_column(2, "label", [["likely", None, "maybe", "3"]]))], None)
    assert (found.positions.tolist(), found.rows_unlabelled) == ([0], 1)
    assert found.rejected["reason"][0].as_py().startswith("unknown label 'maybe'")
    assert found.rejected["source"].to_pylist() == ["file", "file"]


CLIPS = as_table(
    {
        "clip_id": list("abc"),
        "video_id": ["01", "02", "03"],
        "valid_frames": np.ones((3, 2), bool),
        "frame_time": np.tile(np.float32([1.1, 3.1]), (3, 1)),
    }
)


@pytest.mark.parametrize("text", ["id,time_of_event,target\n01,3.1,1\n02,,0\n", "ID;Time_of_event\n01;3,1\n02;\n"])
def test_an_events_table_gives_time_to_accident(tmp_path, text):
    found = labelled(tmp_path, text, CLIPS, DANGER)
    assert found.targets["last_tta"].tolist() == [0, np.inf]
    assert found.targets.as_batch()["danger"] == pytest.approx(np.array([[0.5, 1], [0.05, 0.05]]))
    assert found.rows_unlabelled == 1


def test_a_null_tta_is_no_event_but_a_file_without_tta_has_no_labels():
    with_tta = CLIPS.append_column("tta", pa.array([None, [1.0, None], [1.0]]))
    found = label_rows(DANGER, [("a", CLIPS), ("b", with_tta)], None)
    assert (found.positions.tolist(), found.rows_unlabelled, len(found.rejected)) == ([3, 4], 3, 1)


@given(st.lists(st.integers(0, 10**9), min_size=2, unique=True))
def test_a_row_keeps_its_side_whatever_its_company_or_id_type(numbers):
    def sides(ids):
        return split.sides(row_keys.group_hashes(SPEC, pa.table({"customer_id": ids})), 0.3, 0.3).tolist()

    assert sides(numbers)[1:] == sides(list(map(str, numbers[1:]))) == sides(list(map(float, numbers[1:])))


def test_the_split_has_the_shares_asked_for_and_keeps_videos_whole():
    table = pa.table({"clip_id": np.arange(40_000), "video_id": np.arange(40_000) // 4})
    side = split.sides(row_keys.group_hashes(DANGER, table), 0.1, 0.2).reshape(-1, 4)
    assert (side == side[:, :1]).all()
    assert np.bincount(side[:, 0]) / 10_000 == pytest.approx([0.7, 0.1, 0.2], abs=0.015)


def test_what_counts_as_seen():
    def seen(spec, trained, asked):
        return SeenRows.of(spec, [trained]).contains(spec, asked).tolist()

    undated = ROWS.select(["customer_id"])
    assert seen(SPEC, ROWS[:1], ROWS) == [True, False, False, False]
    assert seen(SPEC, ROWS[:1], undated) == seen(SPEC, undated[:1], ROWS) == [True, True, False, False]
    assert seen(DANGER, CLIPS[:1], pa.table({"clip_id": ["x", "y"], "video_id": ["01", "02"]})) == [True, False]
    assert seen(DANGER, CLIPS[:1], CLIPS.select(["clip_id"])) == [True, False, False]


def test_an_event_time_is_a_number_or_empty(tmp_path):
    assert "is negative" in labelled(tmp_path, "id,time_of_event\n01,-1\n", CLIPS, DANGER).rejected["reason"][0].as_py()
    assert len(labelled(tmp_path, "id,time_of_event\n01,3.1\n01,3.10\n", CLIPS, DANGER).positions) == 1
    for cell in ("3.1s", "#N/A"):
        with pytest.raises(DataError, match=f"must be in seconds.*'{cell}'"):
            labelled(tmp_path, f"id,time_of_event\n01,{cell}\n", CLIPS, DANGER)


@pytest.mark.parametrize("spelling", ["12.000", '"12,000"', "12 000", "12\u202f000", "12'000"])
def test_an_id_with_a_thousands_separator_never_labels_another_row(tmp_path, spelling):
    with pytest.raises(DataError, match="thousands separator"):
        labelled(tmp_path, f"customer_id,label\n{spelling},likely\n", pa.table({"customer_id": [12, 12000]}))


def test_a_two_digit_year_may_be_of_the_last_century():
    assert days(pa.array(["13/01/99", "13/01/26"]), "as_of").to_pylist() == [date(1999, 1, 13), date(2026, 1, 13)]


def test_partition_folders_are_columns_of_a_label_table(tmp_path):
    write(tmp_path / "as_of=2026-02-01/a.parquet", {"customer_id": ["007"], "label": ["likely"]})
    assert label_rows(SPEC, [("rows", ROWS)], LabelTable(at(tmp_path), SPEC, ReadOptions())).positions.tolist() == [1]


def test_a_label_file_that_lacks_a_column_does_not_pass_for_no_event(tmp_path):
    write(tmp_path / "a.parquet", {"clip_id": ["a"], "tta": [[2.0, 1.0]]})
    write(tmp_path / "b.parquet", {"clip_id": ["b"], "danger": [[1.0, 1.0]]})
    with pytest.raises(DataError, match="unlike other files"):
        LabelTable(at(tmp_path), DANGER, ReadOptions())


def test_a_folder_of_csv_parts_is_one_table(tmp_path):
    header, *lines = CLEAN.splitlines(keepends=True)
    for index, shard in enumerate([header + lines[0], header, "", header + "".join(lines[1:])]):
        (tmp_path / f"part-{index}.csv").write_text(shard)
    (tmp_path / "_SUCCESS").touch()
    found = label_rows(SPEC, [("rows", ROWS)], LabelTable(at(tmp_path), SPEC, ReadOptions()))
    assert found.targets["label"].tolist() == [2, 0, 1]


def test_label_files_may_differ_in_their_types(tmp_path):
    write(tmp_path / "a.parquet", {"customer_id": [7], "as_of": DATES[:1], "label": [1]})
    view = pa.array(["likely"], pa.string_view())
    write(tmp_path / "b.parquet", {"customer_id": ["8"], "as_of": ["2026-01-13"], "label": view})
    found = label_rows(SPEC, [("rows", ROWS)], LabelTable(at(tmp_path), SPEC, ReadOptions()))
    assert (found.positions.tolist(), found.targets["label"].tolist()) == ([2, 3], [1, 2])


@pytest.mark.parametrize(
    ("ids", "saved", "cause"),
    [
        (["00417", "12345"], ["417", "12345"], "has the id 417 and the data 00417"),
        (["00417", "00418"], ["00417", "418"], "has the id 418 and the data 00418"),
        ([123456789012, 5], ["1.23457E+11", "5"], "lost digits"),
        ([1500000000000001001, 5], ["1500000000000000000", "5"], "lost its last digits"),
    ],
)
def test_ids_that_a_spreadsheet_has_spoilt_are_refused(tmp_path, ids, saved, cause):
    with pytest.raises(DataError, match=cause):
        labelled(
            tmp_path, "customer_id,label\n" + "".join(f"{key},0\n" for key in saved), pa.table({"customer_id": ids})
        )


def test_numbers_match_padded_text_both_ways_in_joins_and_among_seen_rows(tmp_path):
    numbers, padded = pa.table({"customer_id": [7, 100000]}), pa.table({"customer_id": ["007", "100000"]})
    table = LabelTable(at(write(tmp_path / "a.parquet", numbers.append_column("label", [[0, 1]]))), SPEC, ReadOptions())
    assert label_rows(SPEC, [("rows", padded)], table).targets["label"].tolist() == [0, 1]
    assert labelled(tmp_path, "customer_id,label\n1e+05,1\n", numbers).positions.tolist() == [1]
    for trained, asked in ((numbers, padded), (padded, numbers)):
        assert SeenRows.of(SPEC, [trained[:1]]).contains(SPEC, asked).tolist() == [True, False]


def test_an_events_table_that_matches_nothing_shows_a_video_id(tmp_path):
    with pytest.raises(DataError, match=r"look like '01\.mp4', and the data's video_id like '01'"):
        labelled(tmp_path, "id,time_of_event\n01.mp4,3\n", CLIPS, DANGER)


KEY = uuid.UUID(int=9 << 100, version=4)


@pytest.mark.parametrize(
    ("hashed_then", "column_now"),
    [
        (KEY.hex, pa.array([KEY.bytes], pa.uuid())),
        (KEY.hex, pa.array([str(KEY)])),
        (str(KEY).upper(), pa.array([KEY.bytes])),
        (b"c-17".hex(), pa.array(["c-17"])),
        (b"17".hex(), pa.array([b"17"])),
        ("00017", pa.array([17])),
        ("17", pa.array(["00017"])),
        ("17.00", pa.array([17])),
        ("17.000", pa.array([Decimal("17.000")])),
        (" 17 ", pa.array([" 17 "])),
    ],
)
def test_a_model_of_format_version_1_knows_its_rows(hashed_then, column_now):
    seen = SeenRows(np.array([xxhash.xxh3_64_intdigest(f"row:{hashed_then}".encode())], np.uint64), as_spelt=True)
    assert seen.contains(SPEC, pa.table({"customer_id": column_now})).tolist() == [True]
    assert not seen.contains(SPEC, pa.table({"customer_id": ["18", "c-18"]})).any()
