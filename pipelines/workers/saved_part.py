"""Parts' scores as the workspace keeps them: every input row, scored or with the reason why not.

A part has a file to itself, named by its key. Small parts with no rejected row share a pack.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import pyarrow as pa
import pyarrow.parquet as pq

from heads.rows import REASON
from heads.specs import HeadSpec
from pipelines.base.errors import DataError, RiskheadsError
from pipelines.base.storage import Location, digest
from pipelines.data.part import reading
from pipelines.data.rejects import to_parquet

FORMAT_VERSION = 1
# Prefixes keep users' columns, such as a label named `danger`, apart from ours.
INPUT, OUTPUT, SIGNATURE = "input:", "output:", "signature:"
GROUP = "group"  # the row's video or customer, hashed
PACK = "pack-"


def prefixed(prefix: str, table: pa.Table) -> dict[str, pa.ChunkedArray]:
    return {prefix + name: table[name] for name in table.column_names}


def section(prefix: str, table: pa.Table) -> pa.Table:
    names = [name for name in table.column_names if name.startswith(prefix)]
    return table.select(names).rename_columns([name.removeprefix(prefix) for name in names])


def own_file(key: str) -> str:
    return f"{key}.parquet"


def save(folder: Location, key: str, scored: list[pa.Table], rejected: list[pa.Table]) -> None:
    """Scored rows come first."""
    reasons = [pa.table(prefixed(INPUT, table.drop_columns(REASON)) | {REASON: table[REASON]}) for table in rejected]
    table = pa.concat_tables(
        [*scored, *reasons] or [pa.table({REASON: pa.array([], pa.string())})], promote_options="permissive"
    )
    _write(folder / own_file(key), table, {key: (sum(map(len, scored)), sum(map(len, rejected)))})


def save_pack(folder: Location, rows_by_key: Mapping[str, int], scored: pa.Table) -> None:
    counts = {key: (rows, 0) for key, rows in rows_by_key.items()}
    _write(folder / f"{PACK}{digest(list(counts))}.parquet", scored, counts)


def _write(file: Location, table: pa.Table, counts: Mapping[str, tuple[int, int]]) -> None:
    file.write(to_parquet(table.replace_schema_metadata({"parts": json.dumps(counts)})))


@dataclass(frozen=True, slots=True)
class SavedPart:
    file: Location
    schema: pa.Schema
    start: int
    scored: int
    rejected: int


def parts_in(file: Location) -> dict[str, SavedPart]:
    """By key. Empty if the file is absent or its footer damaged: either way, its parts are scored again."""
    try:
        with reading(file, KeyError, TypeError, ValueError), file.open() as content:
            schema = pq.read_schema(content)
            counts = json.loads(schema.metadata[b"parts"])
    except DataError:
        return {}
    found, start, schema = {}, 0, _shared(schema.remove_metadata())
    for key, (scored, rejected) in counts.items():
        found[key] = SavedPart(file, schema, start, scored, rejected)
        start += scored + rejected
    return found


@lru_cache
def _shared(schema: pa.Schema) -> pa.Schema:
    """One copy of a schema, however many files have it."""
    return schema


def read(file: Location) -> pa.Table:
    try:
        with reading(file), file.open() as content:
            table = pq.ParquetFile(content, page_checksum_verification=True).read(use_threads=False)
    except DataError as error:
        file.delete()
        raise RiskheadsError(f"The saved scores {file} were lost or damaged.", "Run the command again.") from error
    return table.replace_schema_metadata()


def rejects_of(spec: HeadSpec, saved: SavedPart) -> pa.Table:
    rows = read(saved.file)[saved.scored :]
    inputs = section(INPUT, rows)
    return inputs.select(spec.key_columns(inputs.column_names)).append_column(REASON, rows[REASON])
