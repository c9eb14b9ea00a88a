"""A shard: the piece of input that is read, scored and remembered as one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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


@dataclass(frozen=True, slots=True)
class Shard:
    file: Location
    fingerprint: str  # changes whenever the content may have
    size: int
    rows: tuple[int, int] | None = None  # start and stop; None for the whole file
    cached: bool = False
    checksum: str | None = None  # of a cache file, if its record has one
    arrival: str = ""  # the commit that first brought these rows of a cache

    @property
    def identity(self) -> str:
        """A cache file is known by its content, so a cache may move; any other file also by its path."""
        return digest(self.fingerprint, self.rows, None if self.cached else str(self.file))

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
    if not (info := shard.file.info()).is_file or fingerprint(shard.file, info) != shard.fingerprint:
        raise DataError(f"{shard.file} changed while it was being read.", "Run again once it is complete.")


def partitions(file: Location) -> dict[str, str | None]:
    """The columns that `name=value` folders stand for."""
    pairs = (unquote(folder).partition("=") for folder in file.parent.path.split("/") if "=" in folder)
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, _, value in pairs}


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
        gone = isinstance(error, FileNotFoundError | PermissionError)
        if not gone and (getattr(error, "errno", None) or is_remote_failure(error) or isinstance(error, MemoryError)):
            raise
        cause = "it is missing" if isinstance(error, FileNotFoundError) else str(error).strip().partition("\n")[0]
        raise DataError(f"Can't read {file}: {cause}", remedy) from error


def overlapping_groups(metadata: pq.FileMetaData, shard: Shard) -> Iterator[tuple[int, int, int]]:
    """Each row group that holds rows of `shard`: its index, and where those rows start and stop within it."""
    start, stop = shard.rows or (0, metadata.num_rows)
    for index in range(metadata.num_row_groups):
        rows = metadata.row_group(index).num_rows
        if max(start, 0) < min(stop, rows):
            yield index, max(start, 0), min(stop, rows)
        start, stop = start - rows, stop - rows
