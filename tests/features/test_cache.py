import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from pipelines import CacheWriter, DataError, UsageError
from pipelines.features.cache import catalog as cache_module
from pipelines.features.cache import data_file
from tests.support import as_table, at, clips, customers, import_, names_in, read, write


def ids(cache):
    return sorted(read("danger", cache)[0]["clip_id"].to_pylist())


def add(cache, rows, **options):
    with CacheWriter(cache, "danger", **options) as writer:
        writer.write(**rows)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_writer_keeps_every_bit_even_if_the_caller_reuses_its_tensor(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(data_file, "ROW_GROUP_BYTES", 3000)
    features, buffer = torch.randn(30, 8, 16, dtype=dtype), torch.empty(5, 8, 16, dtype=dtype)
    numbers = np.zeros(5, int)
    with CacheWriter(tmp_path, "danger") as writer:
        for start in range(0, 30, 5):
            numbers[:] = range(start, start + 5)
            writer.write(clip_id=numbers, belief_content=buffer.copy_(features[start : start + 5]))
    table, found, _ = read("danger", tmp_path)
    assert (found.dtype, table["clip_id"].to_pylist()) == (dtype, list(range(30)))
    assert torch.equal(found, features)
    assert pq.read_table(tmp_path).num_rows == 30


def test_a_writer_that_fails_adds_nothing(tmp_path):
    def write_a_bad_second_batch():
        with CacheWriter(tmp_path, "danger") as writer:
            writer.write(**clips(4, first=4))
            writer.write(clip_id=["bad"], belief_content=torch.full((1, 8, 16), torch.nan))

    add(tmp_path, clips(4))
    with pytest.raises(DataError, match="'bad' can't be cached: NaN"):
        write_a_bad_second_batch()
    assert ids(tmp_path) == clips(4)["clip_id"]
    assert len(names_in(tmp_path)) == 2


def test_many_writers_and_their_retries_add_each_row_once(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda first: add(tmp_path, clips(4, first=first)), [*range(0, 32, 4)] * 2))
    assert ids(tmp_path) == clips(32)["clip_id"]


def test_a_named_source_is_replaced(tmp_path):
    add(tmp_path, clips(8), source="a")
    add(tmp_path, clips(4, first=8), source="a")
    assert ids(tmp_path) == clips(4, first=8)["clip_id"]


def test_other_features_do_not_mix(tmp_path):
    add(tmp_path, clips(), backbone="one")
    for rows, backbone in ((clips(), "other"), (clips(width=8), "one")):
        with pytest.raises(DataError, match="holds danger features 16 wide, backbone one"):
            add(tmp_path, rows, backbone=backbone)


def test_importing_again_adds_nothing_and_a_change_replaces(session, tmp_path):
    for index in range(3):
        write(tmp_path / f"in/{index}.parquet", clips(4, first=4 * index))
    assert import_(session, "danger", "in", "cache")["rows_imported"] == 12
    assert len(list(tmp_path.glob("cache/*.parquet"))) == 1
    assert import_(session, "danger", tmp_path / "in/../in", "cache")["rows_imported"] == 0
    write(tmp_path / "in/1.parquet", clips(2, first=50))
    (tmp_path / "in/0.parquet").unlink()
    assert import_(session, "danger", "in", "cache", on_overwrite="replace")["rows_imported"] == 2
    assert ids("cache") == [f"clip-{number:06d}" for number in (0, 1, 2, 3, 8, 9, 10, 11, 50, 51)]


def test_a_moved_source_is_not_doubled(session, tmp_path):
    for index in range(3):
        write(tmp_path / f"in/{index}.parquet", clips(4, first=4 * index))
    import_(session, "danger", "in", "cache")
    shutil.move("in", "moved")
    write(tmp_path / "moved/new.parquet", clips(4, first=12))
    import_(session, "danger", "moved", "cache")
    assert ids("cache") == clips(16)["clip_id"]


def test_dtype_narrows_only_when_asked_and_never_silently_to_infinity(session, tmp_path):
    rows = clips(200)
    rows["belief_content"][0, 7, 0] = 1e6
    write(tmp_path / "a.parquet", rows)
    assert import_(session, "danger", "a.parquet", "cache")["rows_rejected"] == 0
    assert read("danger", "cache")[1].dtype == torch.float32
    result = import_(session, "danger", "a.parquet", "cache", torch.float16)
    assert (read("danger", "cache")[1].dtype, len(ids("cache"))) == (torch.float16, 199)
    assert "too large" in pq.read_table(result["rejected"])["reason"][0].as_py()


def test_too_many_rejects_leave_the_cache_as_it_was(session, tmp_path):
    write(tmp_path / "a.parquet", clips(8))
    import_(session, "danger", "a.parquet", "cache")
    write(tmp_path / "a.parquet", clips(4) | {"clip_id": ["a", "b", "c", ""]})
    with pytest.raises(DataError, match=r"1 of 4 rows .* null clip_id, as in .*a\.parquet"):
        import_(session, "danger", "a.parquet", "cache")
    assert ids("cache") == clips(8)["clip_id"]
    import_(session, "danger", "a.parquet", "cache", max_rejects=0.5, on_overwrite="replace")
    assert ids("cache") == ["a", "b", "c"]


def test_clips_of_different_lengths_keep_them(session, tmp_path, monkeypatch):
    for name, frames in (("a", 5), ("b", 9), ("c", 2)):
        torch.save(torch.ones(frames, 16), tmp_path / f"{name}.pt")
    import_(session, "danger", "*.pt", "cache")
    assert list(map(len, read("danger", "cache")[0]["valid_frames"].to_pylist())) == [5, 9, 2]


def test_the_cache_records_how_it_was_pooled(session, tmp_path):
    rows = customers()
    write(tmp_path / "a.parquet", as_table(rows).drop_columns("tx_length"))
    import_(session, "probability", "a.parquet", "cache", head_options={"num_tx_positions": 4})
    assert read("probability", "cache")[1].numpy() == pytest.approx(rows["hidden_states"][:, :4].mean(1), abs=1e-6)
    with pytest.raises(DataError, match="num_tx_positions of 4; expected 5"):
        import_(session, "probability", "a.parquet", "cache", head_options={"num_tx_positions": 5})


def test_an_interrupted_import_keeps_its_finished_tasks(session, tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.importing.conversion.MOST_TASK_BYTES", 1)
    write(tmp_path / "in/a.parquet", clips(4))
    (tmp_path / "in/b.parquet").write_text("damaged")
    with pytest.raises(DataError, match=r"b\.parquet"):
        import_(session, "danger", "in", "cache")
    with pytest.raises(DataError, match="empty"):
        ids("cache")
    write(tmp_path / "in/b.parquet", clips(4, first=4))
    import_(session, "danger", "in", "cache")
    assert (ids("cache"), len(list(tmp_path.glob("cache/*.parquet")))) == (clips(8)["clip_id"], 2)


def test_garbage_goes_after_the_grace_period_and_nothing_else(tmp_path):
    add(tmp_path, clips(8), source="a")
    add(tmp_path, clips(4), source="a")
    (tmp_path / "notes.txt").write_text("mine")
    cache, later = cache_module.Cache(at(tmp_path)), time.time() + 2 * cache_module.GRACE_SECONDS
    cache.collect_garbage(time.time())
    assert len(list(tmp_path.glob("*.parquet"))) == 2
    cache.collect_garbage(later)
    assert (len(list(tmp_path.glob("*.parquet"))), len(ids(tmp_path))) == (1, 4)
    assert (tmp_path / "notes.txt").exists()


def test_damage_newer_formats_and_single_files_are_refused(tmp_path):
    add(tmp_path, clips())
    [file] = tmp_path.glob("*.parquet")
    with pytest.raises(UsageError, match="one file of a cache"):
        ids(file)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(DataError, match=f"{file.name}.*checksum"):
        ids(tmp_path)
    header = tmp_path / "_riskheads/layout.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"format_version": 5}))
    with pytest.raises(DataError, match="format version 5; this release reads up to 4"):
        ids(tmp_path)


def test_a_moved_source_that_then_changes_is_still_replaced(session, tmp_path):
    write(tmp_path / "in/a.parquet", clips(8))
    import_(session, "danger", "in", "cache")
    shutil.move("in", "moved")
    import_(session, "danger", "moved", "cache")
    write(tmp_path / "moved/a.parquet", clips(4, 1))
    import_(session, "danger", "moved", "cache")
    assert ids("cache") == clips(4)["clip_id"]


def test_an_empty_source_is_refused_and_a_lost_file_repaired(session, tmp_path):
    write(tmp_path / "a.parquet", clips(8))
    import_(session, "danger", "a.parquet", "cache")
    next(tmp_path.glob("cache/*.parquet")).unlink()
    import_(session, "danger", "a.parquet", "cache")
    write(tmp_path / "a.parquet", as_table(clips(8))[:0])
    with pytest.raises(DataError, match="is empty"):
        import_(session, "danger", "a.parquet", "cache")
    assert len(ids("cache")) == 8


def test_a_snapshot_inside_a_cache_and_an_emptied_source_have_no_rows(tmp_path):
    add(tmp_path / "cache", clips(4))
    add(tmp_path / "cache", clips(4, first=4), source="a")
    shutil.copytree(tmp_path / "cache", tmp_path / "copy")
    shutil.move(tmp_path / "copy", tmp_path / "cache/.snapshot")
    CacheWriter(tmp_path / "cache", "danger", source="a").close()
    assert ids(tmp_path / "cache") == clips(4)["clip_id"]


def test_a_column_mapping_is_applied_or_refused_but_never_ignored(session, tmp_path):
    rows = as_table(clips(8)).rename_columns({"video_id": "vid", "valid_frames": "mask"})
    import_(session, "danger", write(tmp_path / "a.parquet", rows), "cache")
    assert read("danger", "cache", columns={"video_id": "vid"})[0]["video_id"] == rows["vid"]
    for data in ("a.parquet", "cache"):
        with pytest.raises(DataError, match=r"no column vdi.\nDid you mean vid"):
            read("danger", data, columns={"video_id": "vdi"})
    with pytest.raises(DataError, match="imported without --column valid_frames=mask"):
        read("danger", "cache", columns={"valid_frames": "mask"})


def test_repeated_keys_are_counted(session, tmp_path):
    write(tmp_path / "a.parquet", clips(4) | {"clip_id": ["a", "b", "a", "a"]})
    assert import_(session, "danger", "a.parquet", "cache")["rows_repeated"] == 2


def test_a_copied_source_counts_once_and_outlives_a_change_to_the_copy(session, tmp_path):
    write(tmp_path / "a.parquet", clips(8))
    shutil.copy("a.parquet", "copy.parquet")
    for source in ("a.parquet", "copy.parquet"):
        import_(session, "danger", source, "cache")
    assert ids("cache") == clips(8)["clip_id"]
    import_(session, "danger", write(tmp_path / "copy.parquet", clips(4, first=8)), "cache")
    assert ids("cache") == clips(12)["clip_id"]


def test_a_source_moved_to_another_partition_is_not_doubled(session, tmp_path):
    write(tmp_path / "in/state=new/a.parquet", clips(8))
    import_(session, "danger", "in", "cache")
    shutil.move("in/state=new", "in/state=done")
    import_(session, "danger", "in", "cache")
    assert read("danger", "cache")[0]["state"].to_pylist() == ["done"] * 8


def test_a_mapping_that_just_misses_an_optional_column_is_refused(tmp_path):
    write(tmp_path / "a.parquet", as_table(clips(8)).rename_columns({"valid_frames": "frame_mask"}))
    with pytest.raises(DataError, match=r"no column frame_maks.\nDid you mean frame_mask"):
        read("danger", tmp_path / "a.parquet", columns={"valid_frames": "frame_maks"})


def test_one_value_serves_every_row_and_is_never_split(tmp_path):
    features = torch.randn(2, 8, 16)
    extras = {"video_id": "17", "camera": 3, "speed": torch.tensor(0.5)}
    add(tmp_path, {"clip_id": ["a", "b"], "belief_content": features, **extras}, dtype=torch.bfloat16)
    table, found, _ = read("danger", tmp_path)
    assert table.select(list(extras)).to_pylist() == [{"video_id": "17", "camera": 3, "speed": 0.5}] * 2
    assert found.dtype == torch.bfloat16
    with pytest.raises(UsageError, match="clip_id needs one entry a row"):
        add(tmp_path, {"clip_id": "ab", "belief_content": features})


@pytest.mark.parametrize("cache", ["data/cache", "data/files/cache"])
def test_files_are_never_read_together_with_their_own_cache(session, tmp_path, cache):
    write(tmp_path / "data/files/a.parquet", clips(8))
    assert [import_(session, "danger", "data/files", cache)["rows_imported"] for _ in range(2)] == [8, 0]
    with pytest.raises(UsageError, match=r"both .*a\.parquet and the cache"):
        ids("data")
    (tmp_path / "data/files/a.parquet").unlink()
    write(tmp_path / "data/files/b.parquet", clips(4, first=8))
    assert ids("data") == clips(12)["clip_id"]


def test_a_file_of_another_kind_is_neither_source_nor_cache(session, tmp_path):
    (tmp_path / "labels.csv").write_text("clip_id,hazard\n")
    with pytest.raises(DataError, match="neither Parquet nor a tensor file"):
        import_(session, "danger", "labels.csv", "cache")
    with pytest.raises(UsageError, match=r"labels\.csv is not a writable folder"):
        import_(session, "danger", write(tmp_path / "a.parquet", clips(4)), "labels.csv")
