"""Whatever wrote the features, the same rows come out, or an error that names the cause."""

import os

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from heads.rows.sequences import Sequences
from pipelines.base.errors import DataError, UsageError
from pipelines.features import discovery
from pipelines.features.files import parquet_source, tensor_files, tensor_source
from pipelines.features.files.page_headers import HEADER_START_BYTES, lacks_checksum
from tests.support import as_table, at, clips, customers, read, write

ROWS = clips(12)
ROWS["belief_content"] = (ROWS["belief_content"] * 8).round() / 8 * ROWS["valid_frames"][..., None].astype(np.float32)
FEATURES, IDS, MASK = ROWS["belief_content"], ROWS["clip_id"], ROWS["valid_frames"]
ARRAYS = {"clip_id": np.array(IDS), "belief_content": FEATURES, "valid_frames": MASK}
TENSORS = {"belief_content": torch.tensor(FEATURES), "valid_frames": torch.tensor(MASK)}


def with_features(column):
    return lambda d: write(d / "a.parquet", ROWS | {"belief_content": column})


def ray_tensor(folder):
    """As Ray writes it, without importing Ray."""
    table = as_table(ROWS | {"belief_content": FEATURES.reshape(12, -1)})
    extension = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": "[8, 16]"}
    field = pa.field("belief_content", pa.large_list(pa.float32()), metadata=extension)
    write(folder / "a.parquet", table.cast(table.schema.set(2, field)))


def with_duckdb(folder):
    duckdb.from_arrow(as_table(ROWS)).write_parquet(str(folder / "a.parquet"))


def partitioned(folder):
    pq.write_to_dataset(as_table(ROWS), folder, ["video_id"])
    for marker in ("_SUCCESS", ".part.parquet.crc", "README.md", "_temporary/0.parquet", "._a.parquet"):
        (folder / marker).parent.mkdir(exist_ok=True)
        (folder / marker).write_text("not data")


def one_row_files(save, suffix):
    def make(folder):
        for row, name in enumerate(IDS):
            save({key: values[row].clone() for key, values in TENSORS.items()}, folder / f"{name}{suffix}")

    return make


FORMS = {
    "nested lists": lambda d: write(d / "a.parquet", ROWS),
    "small row groups": lambda d: write(d / "a.parquet", ROWS, row_group_size=5),
    "page checksums": lambda d: write(d / "a.parquet", ROWS, row_group_size=5, write_page_checksum=True),
    "no suffix": lambda d: write(d / "000000_0", ROWS),
    "fp16": with_features(FEATURES.astype(np.float16)),
    "fp64": with_features(FEATURES.astype(np.float64)),
    "tensor": with_features(pa.FixedShapeTensorArray.from_numpy_ndarray(FEATURES)),
    "permuted tensor": with_features(pa.FixedShapeTensorArray.from_numpy_ndarray(FEATURES.mT.copy().mT)),
    "ragged tensor": with_features(pa.array([{"data": row.ravel(), "shape": [8, 16]} for row in FEATURES])),
    "ray": ray_tensor,
    "pandas": lambda d: pd.DataFrame(as_table(ROWS).to_pydict(), index=range(5, 17)).to_parquet(d / "a.parquet"),
    "polars": lambda d: pl.DataFrame(ROWS).write_parquet(d / "a.parquet"),
    "duckdb": with_duckdb,
    "letter case": lambda d: write(d / "A.PARQUET", {name.upper(): values for name, values in ROWS.items()}),
    "mask of 0 and 1": lambda d: write(d / "a.parquet", ROWS | {"valid_frames": MASK.astype(np.uint8)}),
    "partitioned": partitioned,
    "pt": lambda d: torch.save(TENSORS | {"clip_id": IDS, "fps": 10, "config": {"a": 1}}, d / "a.pt"),
    "pt bf16": lambda d: torch.save(
        {**TENSORS, "clip_id": IDS, "belief_content": torch.tensor(FEATURES).bfloat16()}, d / "a.pt"
    ),
    "pt records": lambda d: torch.save(
        [{"clip_id": IDS[i]} | {k: v[i] for k, v in TENSORS.items()} for i in range(12)], d / "a.pt"
    ),
    "npz": lambda d: np.savez_compressed(d / "a.npz", **ARRAYS),
    "npz fortran, big-endian": lambda d: np.savez(
        d / "a.npz", **ARRAYS | {"belief_content": np.asfortranarray(FEATURES, ">f4")}
    ),
    "safetensors": lambda d: safetensors.torch.save_file(
        TENSORS, d / "a.safetensors", {"clip_id": str(IDS).replace("'", '"')}
    ),
    "one-row pt": one_row_files(torch.save, ".pt"),
    "one-row safetensors": one_row_files(safetensors.torch.save_file, ".safetensors"),
    "one-row npz": one_row_files(lambda arrays, file: np.savez(file, **arrays), ".npz"),
}


def assert_clean(table, features, rejected):
    assert (table["clip_id"].to_pylist(), rejected) == (IDS, {})
    assert table["valid_frames"].to_pylist() == MASK.tolist()
    assert np.array_equal(features.float(), FEATURES)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("streamed", [False, True])
def test_every_form_gives_the_clean_rows(tmp_path, monkeypatch, form, streamed):
    monkeypatch.setattr(parquet_source, "POLARS_VALUES", range(0 if streamed else 1 << 30))
    if streamed:
        monkeypatch.setattr(tensor_files, "LOAD_WHOLE_BYTES", 1)
        monkeypatch.setattr(discovery, "SHARD_BYTES", 1)
    for module in (parquet_source, tensor_source):
        monkeypatch.setattr(module, "BATCH_VALUES", 3 * FEATURES[0].size)
    FORMS[form](tmp_path)
    assert_clean(*read("danger", tmp_path))


def test_row_groups_of_a_large_file_are_shared_out(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "SHARD_BYTES", 1)
    write(tmp_path / "a.parquet", ROWS, row_group_size=5)
    assert [shard.rows for shard in discovery.discover([at(tmp_path)]).shards] == [(0, 5), (5, 10), (10, 12)]
    assert_clean(*read("danger", tmp_path))


@pytest.mark.parametrize("suffix", ["parquet", "npz"])
def test_flat_vectors_need_a_shape_and_other_names_a_mapping(tmp_path, suffix):
    flat = {"uid": np.array(IDS), "emb": FEATURES.reshape(12, -1), "valid_frames": MASK}
    write(tmp_path / "a.parquet", flat) if suffix == "parquet" else np.savez(tmp_path / "a.npz", **flat)
    columns = {"clip_id": "uid", "belief_content": "emb"}
    with pytest.raises(DataError, match=r"no column belief_content; it has uid, emb.*\n.*--column"):
        read("danger", tmp_path)
    with pytest.raises(DataError, match="--shape"):
        read("danger", tmp_path, columns=columns)
    assert_clean(*read("danger", tmp_path, columns=columns, shape=(8, 16)))


def test_a_bare_tensor_is_one_row_named_by_its_file(tmp_path):
    torch.save(TENSORS["belief_content"][0].clone(), tmp_path / "_007.v2.pt")
    assert read("danger", tmp_path)[0]["clip_id"].to_pylist() == ["_007.v2"]
    torch.save(TENSORS["belief_content"], tmp_path / "many.pt")
    with pytest.raises(DataError, match=r"many\.pt has no column clip_id"):
        read("danger", tmp_path)


def test_globs_and_paths_that_look_like_them(tmp_path):
    for name in ("a/x.parquet", "a/deep/y.parquet", "b [1]/x.parquet"):
        write(tmp_path / name, ROWS)
    found = {p: len(read("danger", tmp_path / p)[0]) for p in ("*/x.parquet", "**/*.parquet", "a*", "b [1]")}
    assert found == {"*/x.parquet": 24, "**/*.parquet": 36, "a*": 24, "b [1]": 12}
    with pytest.raises(UsageError, match="There is nothing at"):
        read("danger", tmp_path / "c*")


def test_pickled_code_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"belief_content": Trap()}, tmp_path / "a.pt")
    np.savez(tmp_path / "a.npz", belief_content=np.array([Trap()]))
    for name in ("a.pt", "a.npz"):
        with pytest.raises(DataError, match=name):
            read("danger", tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("form", ["nested lists", "pt", "npz", "safetensors"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_file_is_named(tmp_path, form, share):
    FORMS[form](tmp_path)
    [file] = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * share)])
    with pytest.raises(DataError, match=file.name):
        read("danger", tmp_path)


def test_a_failing_checksum_is_noticed(tmp_path):
    file = write(tmp_path / "a.parquet", clips(), write_page_checksum=True, compression="none", use_dictionary=False)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(DataError, match="checksum"):
        read("danger", file)


def large_enough_for_polars(file, **options):
    """Returns the file's bytes, and where those of its features lie."""
    rows = clips(300, width=64)
    assert rows["belief_content"].size in parquet_source.POLARS_VALUES
    write(file, rows, compression="none", use_dictionary=False, **options)
    chunk = pq.read_metadata(file).row_group(0).column(2)
    assert chunk.path_in_schema.startswith("belief_content")
    start = chunk.data_page_offset
    return bytearray(file.read_bytes()), range(start, start + chunk.total_compressed_size)


def test_a_failing_checksum_is_noticed_in_a_file_large_enough_for_polars(tmp_path):
    file = tmp_path / "a.parquet"
    content, features = large_enough_for_polars(file, write_page_checksum=True)
    assert len(read("danger", file)[0]) == 300
    content[features[len(features) // 2]] ^= 1
    file.write_bytes(content)
    with pytest.raises(DataError, match="checksum"):
        read("danger", file)


@pytest.mark.parametrize("garbage", [b"\x00", b"\x1f", b"\x15" + b"\xff" * 40])
def test_a_garbled_page_header_is_reported_as_damage(tmp_path, garbage):
    file = tmp_path / "a.parquet"
    content, features = large_enough_for_polars(file)
    content[features.start : features.start + len(garbage)] = garbage
    file.write_bytes(content)
    with pytest.raises(DataError, match="Can't read"):
        read("danger", file)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("checksummed", [False, True])
def test_a_page_header_says_whether_it_has_a_checksum(tmp_path, checksummed, version):
    options = {"write_page_checksum": checksummed, "data_page_version": version}
    content, features = large_enough_for_polars(tmp_path / "a.parquet", **options)
    assert lacks_checksum(bytes(content[features.start :][:HEADER_START_BYTES])) == (not checksummed)


@given(st.sampled_from([b"", b"\x15", b"\x15\x00\x15\x02\x15\x02"]), st.binary(max_size=HEADER_START_BYTES))
def test_no_bytes_crash_the_look_at_a_page_header(start, rest):
    assert lacks_checksum(start + rest) in (True, False)


def test_bad_clips_are_rejected_with_their_reasons(tmp_path):
    rows = as_table(clips(9)).to_pydict()
    rows["belief_content"][0][3][0] = np.nan
    rows["belief_content"][1][0][0] = np.inf  # a padded frame
    rows["belief_content"][2][4] = [1.0]
    rows["valid_frames"][3] = [False] * 8
    rows["clip_id"][4] = None
    rows["belief_content"][5] = None
    rows["valid_frames"][6] = [True] * 7
    rows["belief_content"][7][7][1] = None
    table, features, rejected = read("danger", write(tmp_path / "a.parquet", rows))
    assert table["clip_id"].to_pylist() == ["clip-000001", "clip-000008"]
    assert features.isfinite().all()
    reasons = [
        "NaN or Inf",
        "wrong shape",
        "no valid frame",
        "null clip_id",
        "wrong shape",
        "wrong shape",
        "NaN or Inf",
    ]
    assert all(found.startswith(start) for found, start in zip(rejected.values(), reasons, strict=True))


def test_customers_are_pooled_over_their_transactions_alone(tmp_path):
    rows = as_table(customers(5)).to_pydict() | {"tx_length": [2, None, 7, 0, 3]}
    rows["hidden_states"][0][2][0] = np.nan  # text
    rows["hidden_states"][4] += rows["hidden_states"][4]
    _, pooled, rejected = read("probability", write(tmp_path / "a.parquet", rows))
    expected = [np.mean(rows["hidden_states"][row][:length], 0) for row, length in ((0, 2), (4, 3))]
    assert pooled.numpy() == pytest.approx(np.array(expected), abs=1e-6)
    assert rejected == {
        1: "fewer than 64 positions and no tx_length",
        2: "tx_length is more than the row's positions",
        3: "tx_length is not a whole number from 1 up",
    }


@given(
    st.lists(st.none() | st.lists(st.lists(st.floats(-9, 9, width=32), min_size=2, max_size=3), max_size=3), min_size=2)
)
def test_any_ragged_column_keeps_exactly_its_well_formed_rows(rows):
    found = Sequences.from_arrow(pa.array(rows, pa.list_(pa.list_(pa.float32())))[1:], width=2)
    good = [row if row and all(len(vector) == 2 for vector in row) else [] for row in rows[1:]]
    assert [row[:length] for row, length in zip(found.padded().tolist(), found.lengths, strict=True)] == good


def test_padding_may_be_null_and_ids_may_be_views(tmp_path):
    frames = [
        [vector if real else None for vector, real in zip(*row, strict=True)]
        for row in zip(FEATURES.tolist(), MASK, strict=True)
    ]
    ids = pa.array([*IDS[:-1], None], pa.string_view())
    table, features, rejected = read(
        "danger", write(tmp_path / "a.parquet", ROWS | {"belief_content": frames, "clip_id": ids})
    )
    assert (table["clip_id"].to_pylist(), rejected) == (IDS[:-1], {None: "null clip_id"})
    assert np.array_equal(features, FEATURES[:-1])


def test_row_dicts_must_have_the_same_keys(tmp_path):
    row = {"clip_id": "a", "belief_content": torch.ones(8, 16)}
    torch.save([row, row | {"tta": torch.ones(8)}], tmp_path / "a.pt")
    with pytest.raises(DataError, match=r"Only some rows of .* have tta"):
        read("danger", tmp_path)
