"""Columns mean what their writer meant, in any type that a file can hold."""

import argparse
import json
import uuid
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

from heads.rows import Problems
from pipelines import CacheWriter, DataError, UsageError
from pipelines.adoption import adopting
from pipelines.features.discovery import discover
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import Reader
from pipelines.features.specs import make_spec, parameter_count
from pipelines.keys.row_keys import key_text
from pipelines.labels.label_table import LabelTable
from pipelines.labels.labelled import label_rows
from tests.support import as_table, at, clips, golden, import_, read, register, score, write
from tests.telling import columns_of, telling_model, valued, write_values

SPEC = make_spec("probability", {})
tensors = pa.FixedShapeTensorArray.from_numpy_ndarray
ODD_COLUMNS = {
    "tensor": tensors(np.arange(8.0).reshape(2, 2, 2)),
    "uuid": pa.array([uuid.UUID(int=7).bytes, None], pa.uuid()),
    "json": pa.array(["{}", None], pa.json_()),
    "bool8": pa.array([1, 0], pa.bool8()),
    "fixed": pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)),
    "views": pa.array([["a"], None], pa.list_(pa.string_view())),
    "record": pa.array([{"a": "x"}, None], pa.struct({"a": pa.string_view()})),
    "map": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
    "category": pa.array(["a", "b"]).dictionary_encode(),
    "nothing": pa.nulls(2),
    "half": pa.array(np.float16([1.5, 2])),
    "money": pa.array([Decimal("1.50"), None]),
    "clock": pa.array([time(1), None]),
    "span": pa.array([timedelta(1), None]),
    "instant": pa.array([datetime(2026, 1, 1), None], pa.timestamp("ns", "Asia/Tokyo")),
}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_any_other_column_survives_import_and_can_be_kept(session):
    write_values("a.parquet", valued([1, 2]), **ODD_COLUMNS)
    import_(session, "probability", "a.parquet", "cache")
    expected = {name: getattr(column, "storage", column).to_pylist() for name, column in ODD_COLUMNS.items()}
    for data in ("a.parquet", "cache"):
        score(session, telling_model(session), data, "out", keep=tuple(ODD_COLUMNS))
        assert pq.read_table("out").select(expected).to_pydict() == expected | {"uuid": [uuid.UUID(int=7), None]}


def test_labels_and_masks_may_be_tensors(session):
    rows = clips(6)
    write(Path("a.parquet"), rows | {"tta": tensors(rows["tta"]), "valid_frames": tensors(rows["valid_frames"] * 1)})
    import_(session, "danger", "a.parquet", "cache")
    table = read("danger", "cache")[0]
    assert (table["tta"].to_pylist(), table["valid_frames"].to_pylist()) == (
        rows["tta"].tolist(),
        rows["valid_frames"].tolist(),
    )


def test_spark_vectors_are_read_dense_and_sparse():
    kind = pa.struct(
        {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
    )
    vectors = [{"type": 1, "values": [1, 2, 3]}, {"type": 0, "size": 3, "indices": [2], "values": [5]}, None]
    write(Path("a.parquet"), {"customer_id": [1, 2, 3], "pooled": pa.array(vectors, kind)})
    _, features, rejected = read("probability", "a.parquet")
    assert (features.tolist(), list(rejected)) == ([[1, 2, 3], [0, 0, 5]], [3])
    write(Path("b.parquet"), {"clip_id": [1], "belief_content": pa.array([vectors[:2]], pa.list_(kind))})
    assert read("danger", "b.parquet")[1].tolist() == [[[1, 2, 3], [0, 0, 5]]]


def test_ids_that_pandas_made_a_range_index_are_read():
    frame = pd.DataFrame({"pooled": [[1.0]] * 4, "label": "likely"}, pd.RangeIndex(10, 18, 2, name="customer_id"))
    frame.to_parquet("a.parquet", row_group_size=3)
    table = read("probability", "a.parquet")[0]
    assert table["customer_id"].to_pylist() == [10, 12, 14, 16]
    assert len(label_rows(SPEC, [("rows", table)], LabelTable(at("a.parquet"), SPEC, ReadOptions())).positions) == 4


def with_class_names(table, **names):
    features = {name: {"names": classes, "_type": "ClassLabel"} for name, classes in names.items()}
    return table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})


def test_hugging_face_class_numbers_stand_for_their_names():
    table = as_table(columns_of(valued(range(4))) | {"label": [0, 1, 2, -1]})
    write(Path("a.parquet"), with_class_names(table, label=["ambiguous", "likely", "unlikely"]))
    rows = read("probability", "a.parquet")[0]
    for labels in (None, LabelTable(at("a.parquet"), SPEC, ReadOptions())):
        assert label_rows(SPEC, [("rows", rows)], labels).targets["label"].tolist() == [1, 2, 0]
    for names, hazards in ((["0", "10", "2"], ["10", "2"]), (["cut_in", "deer", "ice"], [1, 2])):
        write(Path("b.parquet"), with_class_names(as_table(clips(2) | {"hazard": [1, 2]}), hazard=names))
        assert read("danger", "b.parquet")[0]["hazard"].to_pylist() == hazards


@pytest.mark.parametrize(
    "hazards", [["1.0", "0.00", None], [1.0, 0.0, np.nan], pa.array([1, 0, None], pa.decimal128(38, 18))]
)
def test_a_hazard_may_be_spelt_as_a_float(hazards):
    found = make_spec("danger", {"n_hazards": 2}).labels.targets(
        as_table(clips(3) | {"hazard": hazards}), problems := Problems(3)
    )
    assert (found["hazard"].tolist(), problems.ok.all()) == ([1, 0, -1], True)


@pytest.mark.parametrize(
    ("options", "index"),
    [({"classes": "ok,fraud"}, 1), ({"classes": "fraud,ok", "headline": "fraud"}, 0), ({"classes": "yes,no"}, 0)],
)
def test_true_is_the_class_of_that_name_or_the_headline(options, index):
    found = make_spec("probability", options).labels.targets(pa.table({"label": [True, False]}), Problems(2))
    assert found["label"].tolist() == [index, 1 - index]


def test_one_column_may_be_both_clip_and_video():
    write(Path("a.parquet"), as_table(clips(3)).drop_columns("video_id"))
    table = read("danger", "a.parquet", columns={"video_id": "clip_id"})[0]
    assert table["video_id"].to_pylist() == table["clip_id"].to_pylist() == clips(3)["clip_id"]


def test_a_writer_matches_names_as_files_do():
    with CacheWriter("cache", "probability") as writer:
        writer.write(customerId=[1], hidden_states=torch.arange(64.0).view(1, 64, 1), txLength=[3])
    assert read("probability", "cache")[1].tolist() == [[1.0]]


def test_text_dates_are_checked_and_published_in_one_spelling(session):
    write_values("in/a.parquet", valued(range(3)), as_of=["13/01/2026", "2026-01-13", "soon"])
    result = score(session, telling_model(session), "in", "out", read=ReadOptions(max_rejects=0.5))
    assert pq.read_table("out")["as_of"].to_pylist() == ["2026-01-13"] * 2
    assert "not a date, as in 'soon'" in pq.read_table(result["rejected"])["reason"][0].as_py()


def test_sparks_timestamps_follow_the_stated_zone():
    times = [datetime(2026, 3, 1, 23), datetime(2026, 3, 1, 23, 30, 5)]
    write(
        Path("a.parquet"),
        columns_of(valued([1, 2])) | {"as_of": times},
        use_deprecated_int96_timestamps=True,
        store_schema=False,
    )
    for zone, day in (("Europe/Berlin", 2), ("UTC", 1)):
        assert read("probability", "a.parquet", timezone=zone)[0]["as_of"].to_pylist() == [date(2026, 3, day)] * 2


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (["a"], ["1", "a"]),
        (pa.array([2**63], pa.uint64()), ["1", str(2**63)]),
        (pa.array([Decimal("2.00")]), ["1", "2"]),
        (pa.array([uuid.UUID(int=1).bytes], pa.uuid()), ["1", str(uuid.UUID(int=1))]),
    ],
)
def test_ids_of_different_types_are_published_as_text(session, other, expected):
    write_values("in/a.parquet", valued([1]))
    write_values("in/b.parquet", valued([2]), customer_id=other)
    import_(session, "probability", "in", "cache")
    score(session, telling_model(session), "cache", "out")
    assert pq.read_table("out")["customer_id"].to_pylist() == expected


def test_numpy_files_in_bf16_or_of_objects():
    np.save("clip.npy", torch.full((8, 4), 1.5, dtype=torch.bfloat16).view(torch.int16).numpy().view("V2"))
    assert read("danger", "clip.npy")[1].unique().tolist() == [1.5]
    np.savez("objects.npz", clip_id=np.array(["a"], object), belief_content=np.ones((1, 8, 4)))
    with pytest.raises(DataError, match=r"holds clip_id as Python objects.*\n.*astype\(str\)"):
        read("danger", "objects.npz")


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_a_file_that_is_rewritten_while_it_is_read_is_named(name, monkeypatch):
    monkeypatch.setattr("pipelines.features.files.tensor_source.BATCH_VALUES", 1 << 14)
    save = torch.save if name.endswith(".pt") else safetensors.torch.save_file
    save({"clip_id": torch.arange(64), "belief_content": torch.ones(64, 8, 1024)}, name)
    batches = Reader(make_spec("danger", {"in_dim": 1024}), ReadOptions()).rows(*discover([at(name)]).shards)
    next(batches)
    Path(name).write_bytes(b"")
    with pytest.raises(DataError, match="changed while it was being read"):
        list(batches)


@pytest.mark.parametrize(
    "beside",
    [np.float64(0.9), np.arange(3), argparse.Namespace(out=Path("runs"), day=date(2026, 1, 1)), torch.__version__],
)
def test_ordinary_values_beside_the_weights_do_no_harm(beside):
    weights = golden("probability_weights")
    torch.save(
        {"model": {key.replace("mlp.", "mlp._orig_mod."): value for key, value in weights.items()}, "other": beside},
        "a.pt",
    )
    torch.testing.assert_close(adopting.adopt("probability", at("a.pt"), None, {}).weights, weights)


def test_what_is_refused_in_a_checkpoint_is_named():
    torch.save({"model": torch.nn.Linear(1, 1)}, "a.pt")
    with pytest.raises(DataError, match=r"holds a torch\.nn\.modules\.linear\.Linear"):
        adopting.adopt("probability", at("a.pt"), None, {})
    torch.save({"model": torch.nn.Linear(1, 1).state_dict()}, "a.pt")
    with pytest.raises(DataError, match=r"its tensors are model\.weight, model\.bias"):
        adopting.adopt("probability", at("a.pt"), None, {})


def test_huge_sizes_are_refused_before_they_take_memory(session):
    with pytest.raises(UsageError, match="each at most"):
        ReadOptions.parse({}, "8,99999999999", None, 0)
    with pytest.raises(UsageError, match=r"head\.num_classes"):
        make_spec("probability", {"num_classes": 10**10})
    with pytest.raises(UsageError, match="parameters; the limit"):
        parameter_count(make_spec("danger", {"in_dim": 16, "hidden": 1 << 20}))
    write(Path("a.parquet"), clips(2) | {"belief_content": np.ones((2, 128))})
    with pytest.raises(DataError, match="1,000,000 wide; expected 16"):
        score(session, register(session, "danger"), "a.parquet", "out", read=ReadOptions(shape=(10**6, 10**6)))


def test_a_date_anywhere_in_a_file_shows_the_order_of_day_and_month(monkeypatch):
    monkeypatch.setattr("pipelines.features.files.parquet_source.BATCH_VALUES", 3)
    write(Path("a.parquet"), columns_of(valued([1, 2])) | {"as_of": ["01/02/2026", "13/02/2026"]}, row_group_size=1)
    assert read("probability", "a.parquet")[0]["as_of"].to_pylist() == ["2026-02-01", "2026-02-13"]


def test_single_values_and_numpy_bytes_keep_their_meaning():
    keys = [uuid.UUID(int=number << 100, version=4) for number in (1, 2)]
    ids, day = np.array([key.bytes for key in keys], "S16"), np.datetime64("2026-01-13", "ns")
    np.savez("a.npz", customer_id=ids, pooled=np.ones((2, 3)), as_of=day)
    assert key_text(SPEC, read("probability", "a.npz")[0]).to_pylist() == [f"{key} as of 2026-01-13" for key in keys]
    with CacheWriter("cache", "probability") as writer:
        writer.write(customer_id=[2**63], pooled=np.ones((1, 3)), as_of=np.datetime64("2026-01-13"), notes={})
        with pytest.raises(DataError, match="lost digits"):
            writer.write(customer_id=[torch.tensor(20000001.0)], pooled=np.ones((1, 3)))
    assert key_text(SPEC, read("probability", "cache")[0]).to_pylist() == [f"{2**63} as of 2026-01-13"]
