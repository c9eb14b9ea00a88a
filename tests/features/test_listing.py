"""A folder gives its table's rows: all of them, once, and no others."""

import base64
import gzip
import json
import string
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from deltalake import write_deltalake
from pyarrow import fs

from pipelines import DataError
from pipelines.features.discovery import discover
from pipelines.storage.shard import fingerprint
from tests.support import as_table, at, import_, read, write
from tests.telling import columns_of, valued, write_values

BASE85_DIGITS = string.digits + string.ascii_uppercase + string.ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~"
Z85_DIGITS = string.digits + string.ascii_letters + ".-:+=^!/*?&<>()[]{}@%$#"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ids(data):
    return sorted(read("probability", data)[0]["customer_id"].to_pylist())


@pytest.mark.parametrize("data", ["lake", "lake/t", "lake/t/region=a b", "lake/t/*/*.parquet"])
def test_a_delta_table_has_the_rows_that_its_log_says(data):
    for keys, mode in (([1, 2], "error"), ([3], "overwrite"), ([4], "append")):
        table = as_table(columns_of(valued(keys)) | {"region": ["a b"] * len(keys)})
        write_deltalake("lake/t", table, mode=mode, partition_by=["region"])
    assert ids(data.replace("a b", "a%20b")) == [3, 4]


def test_a_delta_table_that_has_lost_a_file_is_refused():
    for key in (1, 2):
        write_deltalake("t", as_table(columns_of(valued([key]))), mode="append")
    next(Path("t").glob("*.parquet")).unlink()
    with pytest.raises(DataError, match=r"lists .*parquet, which is missing"):
        ids("t")


@pytest.mark.parametrize("data", ["t", "t/data", "t/data/a.parquet", "."])
@pytest.mark.parametrize(("name", "marker"), [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/1.commit")])
def test_other_table_formats_are_refused_by_name(data, name, marker):
    write_values("t/data/a.parquet", valued([1]))
    Path("t", marker).parent.mkdir()
    Path("t", marker).write_text("{}")
    with pytest.raises(DataError, match=name):
        ids(data)


def test_any_suffix_is_read_and_what_is_passed_over_is_named():
    for key, name in enumerate(["a.parquet", "b.parquet.0001", "c.parquet.zst", "d.snappy", "e.1", "f.pqt"]):
        write_values(f"in/{name}", valued([key]))
    leftovers = ["a.parquet.bak", "a.parquet~", "g.parquet.tmp", "h.parquet._COPYING_"]
    for name in leftovers:
        write_values(f"in/{name}", valued([99]))
    for name in ("_SUCCESS", "notes.txt", "rows.csv", "a.parquet.md5"):
        Path("in", name).write_text("text")
    assert ids("in") == list(range(6))
    named = {file.name for file in discover([at("in")]).passed_over}
    assert named == {*leftovers, "notes.txt", "rows.csv", "a.parquet.md5"}


def test_rows_that_cannot_be_read_are_never_passed_over():
    content = write_values("in/a.parquet", valued([1])).read_bytes()
    Path("in/b.parquet.gz").write_bytes(gzip.compress(content))
    with pytest.raises(DataError, match=r"b\.parquet\.gz .* compressed"):
        ids("in")
    Path("in/b.parquet.gz").unlink()
    Path("in/c.parquet").symlink_to("unmounted/c.parquet")
    with pytest.raises(DataError, match=r"c\.parquet is a link to unmounted"):
        ids("in")


def test_a_link_is_no_second_file_unless_its_name_makes_other_rows():
    write_values("in/as_of=2026-01-01/a.parquet", valued([1]))
    Path("in/latest").symlink_to("as_of=2026-01-01")
    assert read("probability", "in")[0]["as_of"].to_pylist() == ["2026-01-01"]
    Path("in/as_of=2026-01-02").symlink_to("as_of=2026-01-01")
    assert read("probability", "in")[0]["as_of"].to_pylist() == ["2026-01-01", "2026-01-02"]


EMPTY_SHARDS = {
    "0.parquet": lambda file: write(file, pa.table({})),
    "1.parquet": lambda file: write(file, pa.table({"customer_id": [], "pooled": []})),
    "2.parquet": lambda file: write(file, as_table(columns_of(valued([1])))[:0]),
    "3.npz": lambda file: np.savez(file, customer_id=[], pooled=[]),
    "4.pt": lambda file: torch.save([], file),
    "5.pt": lambda file: torch.save({"customer_id": [], "pooled": torch.empty(0, 3), "fps": 10}, file),
}


@pytest.mark.parametrize("name", EMPTY_SHARDS)
def test_a_shard_without_rows_never_fails_a_folder(session, name):
    write_values("in/z.parquet", valued([1]))
    import_(session, "probability", "in", "cache")
    EMPTY_SHARDS[name](Path("in", name))
    assert import_(session, "probability", "in", "cache")["rows_in"] == 0
    assert ids("in") == ids("cache") == [1]


def test_a_folder_of_other_files_names_them():
    Path("saved").mkdir()
    Path("saved/data-00000.arrow").write_bytes(b"rows")
    with pytest.raises(DataError, match=r"only .*data-00000\.arrow.\n.*to_parquet"):
        ids("saved")


def test_a_remote_file_is_the_same_whether_it_is_dated_in_seconds_or_milliseconds():
    listed, asked, later = (
        fingerprint(at("s3://bucket/a"), fs.FileInfo("bucket/a", fs.FileType.File, size=1, mtime=seconds))
        for seconds in (100.25, 100, 101)
    )
    assert listed == asked != later


def commit_to(table, *actions):
    Path(table, "_delta_log", f"{1:020d}.json").write_text("\n".join(map(json.dumps, actions)))


def first_commit(table):
    lines = Path(table, "_delta_log", f"{0:020d}.json").read_text().splitlines()
    return {kind: action for line in lines for kind, action in json.loads(line).items()}


def test_deletion_vectors_are_refused_only_once_rows_are_deleted_by_one():
    write_deltalake("t", as_table(columns_of(valued(range(30)))), configuration={"delta.enableDeletionVectors": "true"})
    assert len(ids("t")) == 30
    added = first_commit("t")["add"]
    # Row 3, as a 64-bit Roaring bitmap behind Delta's magic number, in Z85.
    bitmap = struct.pack("<IQIIIHHIH", 1681511377, 1, 0, 12346, 1, 0, 0, 16, 3)
    base85 = base64.b85encode(bitmap, pad=True).decode()
    z85 = base85.translate(str.maketrans(BASE85_DIGITS, Z85_DIGITS))
    vector = {"storageType": "i", "pathOrInlineDv": z85, "sizeInBytes": len(bitmap), "cardinality": 1}
    commit_to("t", {"remove": {"path": added["path"], "dataChange": True}}, {"add": added | {"deletionVector": vector}})
    with pytest.raises(DataError, match="has deletion vectors"):
        ids("t")


def test_column_mapping_is_refused_by_name():
    write_deltalake("t", as_table(columns_of(valued([1]))), configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(DataError, match="has column mapping"):
        ids("t")
