"""The files and caches that paths, folders and globs name: each once, and none that a table has dropped."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pyarrow import fs

from pipelines.base.errors import DataError, UsageError
from pipelines.features.cache.catalog import DATA_FILE
from pipelines.features.cache.erased import RECORDS
from pipelines.features.files import table_formats
from pipelines.features.files.file_kinds import is_tensor_file, names_rows
from pipelines.storage.location import Location
from pipelines.storage.shard import partitions
from pipelines.storage.threads import in_threads

GLOB = re.compile(r"(?P<folder>[^*?\[]*)/(?P<pattern>[^/]*[*?\[].*)")


@dataclass
class Listing:
    files: dict[Location, fs.FileInfo] = field(default_factory=dict)
    caches: set[Location] = field(default_factory=set)
    in_caches: list[Location] = field(default_factory=list)  # users' files that lie among a cache's own
    links: set[Location] = field(default_factory=set)  # second names of files that are listed under another
    tables: dict[Location, set[Location]] = field(default_factory=dict)  # the live files of each Delta table

    def table_dropped(self, file: Location) -> bool:
        return any(table.contains(file) and file not in live for table, live in self.tables.items())


def list_files(roots: Sequence[Location]) -> Listing:
    listing = Listing()
    matched = []
    has_links = False
    tables: dict[Location, str] = {}
    for root in roots:
        matches = _expand(root)
        if not matches:
            raise UsageError(f"There is nothing at {root}.", "Check the path.")
        for match in matches:
            place = root.at(match.path)
            listed = [match] if match.is_file else place.entries(recursive=True)
            listed = [info for info in listed if not _in_hidden_folder(info.path, match.path)]
            _add(listing, place, listed)
            has_links |= place.is_local and _has_links(match, listed)
            tables |= table_formats.tables_among(root, listed)
            matched.append(place)
    for found in in_threads(table_formats.tables_around, _folders_from(matched)):
        tables |= found
    listing.tables = {table: table_formats.live_files(table, kind) for table, kind in tables.items()}
    _keep_to_logs(listing, matched)
    if has_links:
        _drop_links(listing)
    return listing


def _add(listing: Listing, place: Location, listed: list[fs.FileInfo]) -> None:
    caches = {info.path.removesuffix(f"/{RECORDS}") for info in listed if info.base_name == RECORDS}
    listing.caches.update(map(place.at, caches))
    for info in listed:
        if not info.is_file:
            continue
        file = place.at(info.path)
        if file.parent.path not in caches:
            listing.files[file] = info
        elif not DATA_FILE.fullmatch(file.name):
            listing.in_caches.append(file)


def _has_links(match: fs.FileInfo, listed: list[fs.FileInfo]) -> bool:
    """Refuses a broken one, as when a disk is not mounted: a listing leaves it out without a word."""
    links = []
    folders = [info.path for info in (match, *listed) if not info.is_file]
    for folder in folders:
        if folder == match.path or not _is_hidden(Path(folder).name):
            with os.scandir(folder) as entries:
                links += [Path(entry.path) for entry in entries if entry.is_symlink()]
    for link in links:
        if not link.exists() and not _is_hidden(link.name) and (names_rows(link.name) or not link.suffix):
            raise DataError(f"{link} is a link to {link.readlink()}, which is missing.", "Mend or remove it.")
    return bool(links) or os.path.realpath(match.path) != match.path


def _folders_from(matched: list[Location]) -> set[Location]:
    """The folders above them, as a partition or a file of a table may be named alone."""
    folders: set[Location] = set()
    for place in matched:
        folder = place if place.name == "data" else place.parent
        while folder.path != "/" and folder not in folders:
            folders.add(folder)
            folder = folder.parent
    return folders


def _keep_to_logs(listing: Listing, matched: list[Location]) -> None:
    if not listing.tables:
        return
    dropped = [file for file in listing.files if listing.table_dropped(file)]
    if dropped and len(dropped) == len(listing.files) and not listing.caches:
        raise DataError(f"The input is empty: {dropped[0]} is no longer part of its Delta table.", "Check the table.")
    for file in dropped:
        del listing.files[file]
    for table, live in listing.tables.items():
        for file in live - listing.files.keys():
            if any(place.contains(file) for place in matched):
                raise DataError(f"The Delta table {table} lists {file}, which is missing.", "Repair the table.")


def _drop_links(listing: Listing) -> None:
    """A file and a symbolic link to it count once, unless the names themselves make the rows differ."""
    names_of: dict[tuple[str, str | None], list[Location]] = {}
    for place in (*listing.files, *listing.caches):
        if place.is_local:
            id_in_name = place.name if is_tensor_file(place) else None
            names_of.setdefault((os.path.realpath(place.path), id_in_name), []).append(place)
    for names in names_of.values():
        if len(names) == 1:
            continue
        kept: list[Location] = []
        for name in sorted(names, key=_preference):
            if any(partitions(name).items() <= partitions(other).items() for other in kept):
                listing.links.add(name)
                listing.files.pop(name, None)
                listing.caches.discard(name)
            else:
                kept.append(name)


def _preference(name: Location) -> tuple[bool, int, bool, str]:
    """A sort key: first a name with a known suffix, then one with more partitions, then one that is no link."""
    is_link = os.path.realpath(name.path) != name.path
    return not names_rows(name.name), -len(partitions(name)), is_link, name.path


def _is_hidden(folder: str) -> bool:
    return folder[:1] in (".", "_") and "=" not in folder


def _in_hidden_folder(path: str, root: str) -> bool:
    folders = path.removeprefix(root).split("/")[:-1]
    return any(map(_is_hidden, folders))


def _expand(root: Location) -> list[fs.FileInfo]:
    """What a path or glob names. A path that exists is never taken for a glob."""
    info = root.info()
    if info.type != fs.FileType.NotFound:
        return [info]
    parts = GLOB.fullmatch(root.path)
    if not parts:
        return []
    from pipelines.features.files.globs import glob  # a tenth of a second that plain paths don't need

    return glob(root.at(parts["folder"] or "/"), parts["pattern"])
