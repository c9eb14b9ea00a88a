"""From DATA as the user wrote it (files, folders, globs, URIs, caches) to shards."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyarrow.parquet as pq
from pyarrow import fs

from pipelines.base.errors import DataError, UsageError
from pipelines.base.progress import warn_once
from pipelines.base.text import some_of
from pipelines.features.cache.catalog import DATA_FILE, Cache
from pipelines.features.cache.erased import RECORDS, require_not_erased
from pipelines.features.cache.record import Layout
from pipelines.features.files import file_kinds
from pipelines.features.files.listing import Listing, list_files
from pipelines.storage.location import Location
from pipelines.storage.shard import RowRange, Shard, digest_of, fingerprint, read_errors
from pipelines.storage.threads import in_threads

SHARD_BYTES = 128 << 20
NAMED_AT_MOST = 20


@dataclass(frozen=True)
class Data:
    roots: list[Location]
    shards: list[Shard]
    layouts: dict[Location, Layout]  # of the caches among the shards
    passed_over: list[Location] = field(default_factory=list)  # visible files that hold no rows
    listing: Listing = field(default_factory=Listing)

    @cached_property
    def digest(self) -> str:
        return digest_of(self.shards)

    def __str__(self) -> str:
        return some_of(self.roots, 3)

    def require_current(self) -> None:
        """What was written before this passes is there for a `forget` to find."""
        require_not_erased({shard.file for shard in self.shards if shard.cached})

    def names_passed_over(self) -> list[str] | None:
        return list(map(str, self.passed_over[:NAMED_AT_MOST])) or None


def discover(roots: Sequence[Location], besides: Location | None = None) -> Data:
    """`besides` is a cache to pass over, if it lies among the files."""
    listing = list_files(roots)
    files, passed_over = files_of_rows(listing, roots)
    if named := set(roots) & set(passed_over):
        raise DataError(
            f"{min(named)} is neither Parquet nor a tensor file.", "A CSV file of labels goes after --labels."
        )
    roots_of_caches = listing.caches - {besides} if files else listing.caches
    caches = [Cache(root) for root in sorted(roots_of_caches)]
    _refuse_rows_twice(files.keys(), caches)
    _let_times_settle(files)
    shards = [shard for one in caches for shard in one.shards()] + _shards_of(files)
    layouts = {one.root: layout for one in caches if (layout := one.layout())}
    data = Data(list(roots), shards, layouts, passed_over, listing)
    if not shards:
        raise _no_rows(data)
    report_passed_over(passed_over)
    return data


def _shards_of(files: dict[Location, fs.FileInfo]) -> list[Shard]:
    whole = [Shard(file, fingerprint(file, info), info.size) for file, info in files.items()]
    large = [shard for shard in whole if shard.size > SHARD_BYTES and not file_kinds.is_tensor_file(shard.file)]
    pieces = dict(zip(large, in_threads(_split, large), strict=True))
    return [piece for shard in whole for piece in pieces.get(shard, [shard])]


def files_of_rows(listing: Listing, named: Sequence[Location]) -> tuple[dict[Location, fs.FileInfo], list[Location]]:
    """Those that hold rows, in order of path, and the other visible ones."""
    named_set = set(named)
    visible = [file for file in listing.files if file in named_set or not file_kinds.is_hidden(file)]
    visible.sort(key=lambda file: file.path)

    def holds_rows(file: Location) -> bool:
        if file in named_set:
            return file_kinds.is_parquet(file)
        return file_kinds.holds_rows(file, listing.files[file].size)

    unclear = [file for file in visible if not file_kinds.names_rows(file.name)]
    others = {file for file, holds in zip(unclear, in_threads(holds_rows, unclear), strict=True) if not holds}
    passed_over = sorted([*others, *(file for file in listing.in_caches if not file_kinds.is_hidden(file))])
    return {file: listing.files[file] for file in visible if file not in others}, passed_over


def report_passed_over(files: list[Location]) -> None:
    if files:
        warn_once(f"passed over, as not among the rows: {some_of(files, NAMED_AT_MOST)}")


def _no_rows(data: Data) -> DataError:
    kinds = ", ".join((file_kinds.PARQUET_SUFFIXES[0], *file_kinds.TENSOR_SUFFIXES))
    remedy = f"It must be a cache with rows, or hold files ending in {kinds}."
    if not data.passed_over:
        return DataError(f"The input {data} is empty.", remedy)
    if any(file.name.endswith(".arrow") for file in data.passed_over):
        remedy += " A Hugging Face dataset converts with its to_parquet()."
    return DataError(f"The input {data} holds no file that can be read, only {some_of(data.passed_over, 5)}.", remedy)


def _let_times_settle(files: dict[Location, fs.FileInfo]) -> None:
    """An object store dates files to the second, so a rewrite within the second that we read in would never show."""
    newest = max((info.mtime_ns // 10**9 for file, info in files.items() if not file.is_local), default=0)
    time.sleep(min(1, max(0, newest + 1 - time.time())))


def _refuse_rows_twice(files: Collection[Location], caches: Collection[Cache]) -> None:
    if strays := [file for file in files if DATA_FILE.fullmatch(file.name)]:
        raise UsageError(
            f"{strays[0]} is one file of a cache, and may hold retired rows.",
            f"Name the cache's folder, with its {RECORDS} folder inside.",
        )
    if not (files and caches):
        return
    names = set(map(str, files))
    for one in caches:
        if both := names.intersection(one.intact().sources):
            raise UsageError(
                f"The input holds both {min(both)} and the cache {one.root} that it was imported into.",
                "Name the cache alone, or just the files.",
            )


def _split(shard: Shard) -> list[Shard]:
    """A large Parquet file as runs of row groups, so that workers can share it."""
    with read_errors(shard.file), shard.file.open() as content:
        metadata = pq.read_metadata(content)
    pieces, start, stop = [], 0, 0
    for index in range(metadata.num_row_groups):
        stop += metadata.row_group(index).num_rows
        size = shard.size * (stop - start) // max(metadata.num_rows, 1)
        if stop > start and (size >= SHARD_BYTES // 2 or stop == metadata.num_rows):
            pieces.append(replace(shard, size=size, rows=RowRange(start, stop)))
            start = stop
    return pieces
