"""What a glob matches, and which folders it lists to find out."""

from pathlib import Path

import pytest

from pipelines.base.errors import UsageError
from pipelines.features.files.globs import glob
from pipelines.features.files.listing import list_files
from pipelines.storage.location import Location
from tests.support import at

FILES = [
    "a.pq",
    "day=01/x.pq",
    "day=01/deep/y.pq",
    "day=02/x.pq",
    "day=10/x.pq",
    "day=10/_tmp/x.pq",
    "day=10/_tmp/_tmp/x.pq",
    ".trash/x.pq",
    "cache/_riskheads/README",
]


@pytest.fixture
def lake(tmp_path):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("rows")
    return at(tmp_path)


def matched(lake, pattern):
    return sorted(str(Path(info.path).relative_to(lake.path)) for info in glob(lake, pattern))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*", ["a.pq", "cache", "day=01", "day=02", "day=10"]),
        ("**.pq", ["a.pq"]),
        ("day=0?/x.pq", ["day=01/x.pq", "day=02/x.pq"]),
        ("day=[!0]*/*", ["day=10/x.pq"]),
        ("**/*.pq", ["a.pq", "day=01/deep/y.pq", "day=01/x.pq", "day=02/x.pq", "day=10/x.pq"]),
        ("day=?1/**", ["day=01/deep", "day=01/deep/y.pq", "day=01/x.pq"]),
        ("**/deep[!x]*", []),
        (".*/x.pq", [".trash/x.pq"]),
        ("**/_tmp/x.pq", ["day=10/_tmp/x.pq"]),
        ("c*/*", ["cache/_riskheads"]),
    ],
)
def test_what_a_glob_matches(lake, pattern, expected):
    assert matched(lake, pattern) == expected


def test_a_glob_lists_only_the_folders_that_can_hold_a_match(lake, monkeypatch):
    listed, entries = [], Location.entries

    def noting(folder):
        listed.append(folder)
        return entries(folder)

    monkeypatch.setattr(Location, "entries", noting)
    glob(lake, "day=0*/x.pq")
    assert listed == [lake, lake / "day=01", lake / "day=02"]


@pytest.mark.parametrize("pattern", ["*/x.pq", "**/x.pq", "*/_tmp"])
def test_a_folder_that_cannot_be_listed_is_an_error(lake, monkeypatch, pattern):
    entries = Location.entries

    def failing(folder):
        if folder.name == "day=02":
            raise OSError("the store is down")
        return entries(folder)

    monkeypatch.setattr(Location, "entries", failing)
    with pytest.raises(OSError, match="the store is down"):
        glob(lake, pattern)


def test_a_glob_without_a_match_is_refused(lake):
    with pytest.raises(UsageError, match="There is nothing at"):
        list_files([lake / "missing/*.pq"])
