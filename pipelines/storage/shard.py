"""A shard: the piece of input that is read, scored and remembered as one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from pipelines.base.digest import digest
from pipelines.base.errors import DataError
from pipelines.storage.location import Location, is_remote_failure

# Opening a file costs about as much as reading this much of one.
FILE_OVERHEAD_BYTES = 256 << 10
REWRITE = "Write it again or remove it."


class RowRange(NamedTuple):
    start: int
    stop: int


class GroupSlice(NamedTuple):
    """Some rows of a Parquet row group, counted from the group's first."""

    group: int
    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class Shard:
    file: Location
    fingerprint: str  # changes whenever the content may have
    size: int
    rows: RowRange | None = None  # None for the whole file
    cached: bool = False
    checksum: str | None = None  # of a cache file, if its record has one
    arrival: str = ""  # the commit that first brought these rows of a cache

    @property
    def identity(self) -> str:
        """A cache file is known by its content, so a cache may move; any other file also by its path."""
        return digest(self.fingerprint, self.rows, None if self.cached else str(self.file))

    @property
    def first_row(self) -> int:
        return self.rows.start if self.rows else 0

    @property
    def cost(self) -> int:
        return self.size + FILE_OVERHEAD_BYTES


def fingerprint(file: Location, info: fs.FileInfo) -> str:
    if not file.is_local:  # some stores list milliseconds, but answer for one object in seconds
        return f"{info.size}-{info.mtime_ns // 10**9 * 10**9}-0"
    # The change time catches a rewrite that kept the size and modification time, as `cp -p` can.
    changed = os.stat(file.path).st_ctime_ns  # noqa: PTH116 (a Path costs more than the call)
    return f"{info.size}-{info.mtime_ns}-{changed}"


def require_unchanged(shard: Shard) -> None:
    info = shard.file.info()
    if not info.is_file or fingerprint(shard.file, info) != shard.fingerprint:
        raise DataError(f"{shard.file} changed while it was being read.", "Run again once it is complete.")


def partitions(file: Location) -> dict[str, str | None]:
    """The columns that `name=value` folders stand for."""
    columns = {}
    for folder in file.parent.path.split("/"):
        if "=" in folder:
            name, _, value = unquote(folder).partition("=")
            columns[name] = None if value == "__HIVE_DEFAULT_PARTITION__" else value
    return columns


def digest_of(shards: Iterable[Shard]) -> str:
    return digest([shard.identity for shard in shards])


def pack(shards: Iterable[Shard], target_bytes: int) -> list[list[Shard]]:
    """Neighbouring shards grouped into tasks of about `target_bytes`."""
    tasks: list[list[Shard]] = []
    filled = target_bytes
    for shard in shards:
        if filled + shard.cost > target_bytes:
            tasks.append([])
            filled = 0
        tasks[-1].append(shard)
        filled += shard.cost
    return tasks


@contextmanager
def read_errors(file: Location, *malformed: type[BaseException], remedy: str = REWRITE) -> Iterator[None]:
    """Report a file that can't be read as bad data. A failing network or disk stays an OSError."""
    try:
        yield
    except (OSError, pa.ArrowException, *malformed) as error:
        is_out_of_reach = isinstance(error, FileNotFoundError | PermissionError)
        is_system_failure = getattr(error, "errno", None) or is_remote_failure(error) or isinstance(error, MemoryError)
        if is_system_failure and not is_out_of_reach:
            raise
        cause = "it is missing" if isinstance(error, FileNotFoundError) else str(error).strip().partition("\n")[0]
        raise DataError(f"Can't read {file}: {cause}", remedy) from error


def overlapping_groups(metadata: pq.FileMetaData, shard: Shard) -> Iterator[GroupSlice]:
    """The rows of `shard` in each row group that has any."""
    wanted = shard.rows or RowRange(0, metadata.num_rows)
    rows_before = 0
    for group in range(metadata.num_row_groups):
        group_rows = metadata.row_group(group).num_rows
        start = max(wanted.start - rows_before, 0)
        stop = min(wanted.stop - rows_before, group_rows)
        if start < stop:
            yield GroupSlice(group, start, stop)
        rows_before += group_rows
