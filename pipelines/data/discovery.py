"""From DATA as the user wrote it (files, folders, globs, URIs, caches) to parts."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property

import pyarrow.parquet as pq
from pyarrow import fs

from pipelines.base.errors import DataError, UsageError
from pipelines.base.storage import Location, in_threads
from pipelines.data.cache import DATA_FILE, RECORDS, Cache, Layout
from pipelines.data.part import Part, digest_of, fingerprint, reading

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq", ".parquet.gzip", ".parquet.gz", ".parquet.snappy", ".parquet.zstd")
TENSOR_SUFFIXES = (".pt", ".pth", ".npz", ".npy", ".safetensors")
PART_BYTES = 128 << 20


@dataclass(frozen=True)
class Data:
    roots: list[Location]
    parts: list[Part]
    layouts: dict[Location, Layout]  # of the caches among the parts

    @cached_property
    def digest(self) -> str:
        return digest_of(self.parts)

    def __str__(self) -> str:
        return ", ".join(map(str, self.roots[:3])) + (f" and {len(self.roots) - 3} more" if len(self.roots) > 3 else "")


def discover(roots: Sequence[Location], besides: Location | None = None) -> Data:
    """`besides` is a cache to pass over, if it lies among the files."""
    files: dict[Location, fs.FileInfo] = {}
    caches: dict[Location, Cache] = {}
    for root in roots:
        if not (matches := list(_expand(root))):
            raise UsageError(f"There is nothing at {root}.", "Check the path.")
        for match in matches:
            listed = [match] if match.is_file else root.at(match.path).entries(recursive=True)
            listed = [info for info in listed if not _in_hidden_folder(info.path, match.path)]
            found = {info.path.removesuffix(f"/{RECORDS}") for info in listed if info.base_name == RECORDS}
            caches |= {root.at(path): Cache(root.at(path)) for path in found}
            for info in listed:
                file = root.at(info.path)
                if not info.is_file or file.parent.path in found:
                    continue
                named = info.path == root.path
                if _holds_rows(file, info) or (named and (is_tensor_file(file) or _is_parquet(file))):
                    files[file] = info
                elif named:
                    raise DataError(
                        f"{file} is neither Parquet nor a tensor file.", "A CSV file of labels goes after --labels."
                    )
    if files and besides:
        caches.pop(besides, None)
    _refuse_rows_twice(files.keys(), caches.values())
    whole = [
        Part(file, fingerprint(file, info), info.size)
        for file, info in sorted(files.items(), key=lambda item: item[0].path)
    ]
    large = [part for part in whole if part.size > PART_BYTES and not is_tensor_file(part.file)]
    pieces = dict(zip(large, in_threads(_split, large), strict=True))
    parts = [part for _, cache in sorted(caches.items()) for part in cache.parts()]
    parts += [piece for part in whole for piece in pieces.get(part, [part])]
    data = Data(list(roots), parts, {root: layout for root, cache in caches.items() if (layout := cache.layout())})
    if not parts:
        kinds = ", ".join((PARQUET_SUFFIXES[0], *TENSOR_SUFFIXES))
        raise DataError(
            f"The input {data} is empty.", f"It must be a cache with rows, or hold files ending in {kinds}."
        )
    return data


def _refuse_rows_twice(files: Collection[Location], caches: Collection[Cache]) -> None:
    if strays := [file for file in files if DATA_FILE.fullmatch(file.name)]:
        raise UsageError(
            f"{strays[0]} is one file of a cache, and may hold retired rows.",
            f"Name the cache's folder, with its {RECORDS} folder inside.",
        )
    if not (files and caches):
        return
    names = set(map(str, files))
    for cache in caches:
        if both := names.intersection(cache.intact_sources()):
            raise UsageError(
                f"The input holds both {min(both)} and the cache {cache.root} that it was imported into.",
                "Name the cache alone, or just the files.",
            )


def is_tensor_file(file: Location) -> bool:
    return file.name.lower().endswith(TENSOR_SUFFIXES)


def _in_hidden_folder(path: str, root: str) -> bool:
    folders = path.removeprefix(root).split("/")[:-1]
    return any(folder[:1] in (".", "_") and "=" not in folder for folder in folders)


def _holds_rows(file: Location, info: fs.FileInfo) -> bool:
    if "." in file.name or file.name[0] == "_" or not info.size:
        return file.name[0] != "." and file.name.lower().endswith(PARQUET_SUFFIXES + TENSOR_SUFFIXES)
    return _is_parquet(file)  # Hive and Athena give their files no suffix


def _is_parquet(file: Location) -> bool:
    with reading(file), file.open() as content:
        return bool(content.read(4) == b"PAR1")


def _expand(pattern: Location) -> Iterator[fs.FileInfo]:
    """What a path or glob names. A path that exists is never taken for a glob."""
    if (info := pattern.info()).type != fs.FileType.NotFound:
        yield info
    elif wild := re.fullmatch(r"([^*?\[]*)/([^/]*[*?\[][^/]*)(?:/(.*))?", pattern.path):
        yield from _matching(pattern.at(wild[1] or "/"), [wild[2], *(wild[3].split("/") if wild[3] else [])])


def _matching(folder: Location, steps: list[str]) -> Iterator[fs.FileInfo]:
    step, *rest = steps
    if step == "**":
        yield from _matching(folder, rest or ["*"])
    for info in folder.entries():
        hidden = info.base_name[0] in "._" and info.base_name != RECORDS and not info.is_file and step[0] not in "._"
        if hidden or not fnmatchcase(info.base_name, step):
            continue
        if not rest and step != "**":
            yield info
        elif not info.is_file:
            yield from _matching(folder.at(info.path), steps if step == "**" else rest)


def _split(part: Part) -> list[Part]:
    """A large Parquet file as runs of row groups, so that workers can share it."""
    with reading(part.file), part.file.open() as content:
        metadata = pq.read_metadata(content)
    pieces, start, stop = [], 0, 0
    for index in range(metadata.num_row_groups):
        stop += metadata.row_group(index).num_rows
        size = part.size * (stop - start) // max(metadata.num_rows, 1)
        if stop > start and (size >= PART_BYTES // 2 or stop == metadata.num_rows):
            pieces.append(replace(part, size=size, rows=(start, stop)))
            start = stop
    return pieces
