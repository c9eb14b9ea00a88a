"""Folders in which a log, and not the listing, says which files hold the table's rows."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from pipelines.base.errors import DataError
from pipelines.storage.location import Location
from pipelines.storage.shard import partitions, read_errors

DELTA = "Delta"
MARKERS = {"_delta_log": DELTA, ".hoodie": "Hudi"}
ICEBERG_METADATA = re.compile(r"/metadata/[^/]*\.metadata\.json(\.gz)?$")
EXPORT = "Export its rows to plain Parquet files, in a folder of their own."


def tables_among(root: Location, listed: Iterable[fs.FileInfo]) -> dict[Location, str]:
    """The root and format of each table whose log is in a listing."""
    tables = {}
    for info in listed:
        if info.base_name in MARKERS:
            tables[root.at(info.path).parent] = MARKERS[info.base_name]
        elif iceberg := ICEBERG_METADATA.search(info.path):
            tables[root.at(info.path[: iceberg.start()])] = "Iceberg"
    return tables


def tables_around(folder: Location) -> dict[Location, str]:
    """The table, if any, whose root is `folder`, or whose data folder it is."""
    try:
        markers = [(folder / name).info() for name in MARKERS]
        listed = [info for info in markers if info.type == fs.FileType.Directory]
        if folder.name == "data" and (folder.parent / "metadata").info().type == fs.FileType.Directory:
            listed += (folder.parent / "metadata").entries()
    except OSError:  # above what we may read, and so no table of ours
        return {}
    return tables_among(folder, listed)


def live_files(table: Location, table_format: str) -> set[Location]:
    if table_format != DELTA:
        raise DataError(
            f"{table} is a table in the {table_format} format, whose folder also holds rows that it no longer has.",
            EXPORT,
        )
    from deltalake import DeltaTable  # a quarter of a second that other inputs don't need
    from deltalake.exceptions import DeltaError

    with _local_log(table) as folder, read_errors(table, DeltaError, remedy=EXPORT):
        delta = DeltaTable(folder)
        metadata = delta.metadata()
        added = pa.table(delta.get_add_actions(flatten=True))
        if metadata.configuration.get("delta.columnMapping.mode", "none") != "none":
            raise _unsupported(table, "column mapping")
        reader_features = delta.protocol().reader_features or []
        if "deletionVectors" in reader_features and len(pa.table(delta.deletion_vectors())):
            raise _unsupported(table, "deletion vectors")
    paths = [unquote(path) for path in added["path"].to_pylist()] if len(added) else []
    if any("://" in path or path.startswith(("/", "file:")) for path in paths):
        raise _unsupported(table, "files outside its folder")
    files = {table / path for path in paths}
    if any(not partitions(file).keys() >= set(metadata.partition_columns) for file in files):
        raise _unsupported(table, "partition values that are not in its paths")
    return files


def _unsupported(table: Location, feature: str) -> DataError:
    return DataError(f"The Delta table {table} has {feature}, which riskheads can't read.", EXPORT)


@contextmanager
def _local_log(table: Location) -> Iterator[str]:
    """A remote log is copied, so that there is one set of credentials and endpoints to get right."""
    if table.is_local:
        yield table.path
        return
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "_delta_log")
        log.mkdir()
        fs.copy_files(f"{table.path}/_delta_log", str(log), source_filesystem=table.filesystem)
        yield folder
