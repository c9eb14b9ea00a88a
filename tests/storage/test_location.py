import os
import time

import pytest

from pipelines.base.errors import UsageError
from pipelines.storage.location import DAY
from pipelines.storage.threads import in_threads, read_ahead
from pipelines.storage.workspace import Workspace
from tests.support import at, names_in, write_and_interrupt


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path):
    file = at(tmp_path / "file")
    file.write(b"earlier")

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt(file)
    assert (file.read(), names_in(tmp_path)) == (b"earlier", ["file"])


def test_uris_keep_their_options_and_refuse_credentials():
    location = at("s3://bucket/a b/?region=eu-west-1") / "file"
    assert (str(location), location.query) == ("s3://bucket/a b/file", "?region=eu-west-1")
    with pytest.raises(UsageError) as refusal:
        at("s3://key:sec/ret@bucket/data")
    assert "sec" not in str(refusal.value)


def test_a_file_that_shrinks_while_open_reads_short(tmp_path):
    file = at(tmp_path / "file")
    file.write(b"x" * 100_000)
    with file.mapped() as mapped:
        assert mapped.read_buffer().size == 100_000
    with file.open() as content:
        os.truncate(file.path, 10)
        assert content.read(100_000) == b"x" * 10


def test_threads_keep_the_order():
    assert list(in_threads(lambda n: n * n, range(200), ahead=3)) == [n * n for n in range(200)]
    assert list(read_ahead(iter(range(50)))) == list(range(50))


def test_pruning_takes_only_our_own_old_files(tmp_path):
    workspace, long_ago = Workspace(at(tmp_path)), time.time() - 40 * DAY
    old = [workspace.rejected("a" * 32), workspace.training("b" * 32) / "checkpoint"]
    kept = [workspace.root / "rejected/notes.txt", workspace.night("2020-01-01") / f"{'c' * 32}.parquet"]
    for file in old + kept:
        file.write(b"x")
        os.utime(file.path, (long_ago, long_ago))
    kept.append(workspace.rejected("d" * 32))
    kept[-1].write(b"x")
    workspace.prune()
    assert [file.exists() for file in old + kept] == [False] * 2 + [True] * 3


def test_a_folder_with_someone_elses_reports_is_no_workspace(tmp_path):
    (tmp_path / "reports").mkdir()
    with pytest.raises(UsageError, match="reports folder that riskheads did not make"):
        Workspace(at(tmp_path)).open()
