"""One task's scores as the workspace keeps them: every input row, scored or with the reason why not.

The file has the index's length, the index, and Arrow streams. The index and the streams each end in a checksum.
"""

import base64
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

import pyarrow as pa

from heads.checksums import DamagedError
from pipelines.storage.location import Location
from pipelines.storage.records import verified, with_checksum

FORMAT_VERSION = 2
LENGTH_BYTES = 8
# Prefixes keep users' columns, such as a label named `danger`, apart from ours.
INPUT, OUTPUT, SIGNATURE = "input:", "output:", "signature:"
GROUP = "group"  # the row's video or customer, hashed


def prefixed(prefix: str, table: pa.Table) -> dict[str, pa.ChunkedArray]:
    return {prefix + name: table[name] for name in table.column_names}


def section(prefix: str, table: pa.Table) -> pa.Table:
    names = [name for name in table.column_names if name.startswith(prefix)]
    return table.select(names).rename_columns([name.removeprefix(prefix) for name in names])


@dataclass(frozen=True)
class ShardScores:
    scored: pa.Table
    rejected: pa.Table
    content: str = ""  # a digest of the rows that were read, whatever the model and wherever their file is


@dataclass(frozen=True, slots=True)
class ShardSummary:
    """What the index alone tells of a shard."""

    schema: pa.Schema
    scored: int
    rejected: int
    precision: str
    content: str


@dataclass(frozen=True)
class _Place:
    stream: int
    start: int
    rows: int


class _Streams:
    """Tables with the same columns share a stream, which is much quicker to read than many small ones."""

    def __init__(self) -> None:
        self._schemas: list[pa.Schema] = []
        self._tables: list[list[pa.Table]] = []
        self._rows: list[int] = []

    def add(self, table: pa.Table) -> _Place:
        if table.schema not in self._schemas:
            self._schemas.append(table.schema)
            self._tables.append([])
            self._rows.append(0)
        stream = self._schemas.index(table.schema)
        place = _Place(stream, self._rows[stream], len(table))
        self._tables[stream].append(table)
        self._rows[stream] += len(table)
        return place

    def write_to(self, body: pa.BufferOutputStream) -> list[dict[str, Any]]:
        described = []
        for schema, tables in zip(self._schemas, self._tables, strict=True):
            described.append({"offset": body.tell(), "schema": base64.b64encode(schema.serialize()).decode()})
            with pa.ipc.new_stream(body, schema) as writer:
                writer.write_table(pa.concat_tables(tables).combine_chunks())
        return described


def write(file: Location, shards: Mapping[str, ShardScores], precision: str) -> None:
    streams, body = _Streams(), pa.BufferOutputStream()
    places = {
        key: {
            "scored": asdict(streams.add(shard.scored)),
            "rejected": asdict(streams.add(shard.rejected)),
            "content": shard.content,
        }
        for key, shard in shards.items()
    }
    index = {"parts": places, "streams": streams.write_to(body), "precision": precision}
    head = with_checksum(json.dumps(index).encode())
    file.write(len(head).to_bytes(LENGTH_BYTES, "little") + head + with_checksum(body.getvalue()))


def summaries(file: Location) -> dict[str, ShardSummary]:
    """By key. Raises DamagedError, also if the file has gone."""
    with _opened(file) as content:
        index = _index(content)
    schemas = [_schema(stream["schema"]) for stream in index["streams"]]
    return {
        key: ShardSummary(
            schemas[shard["scored"]["stream"]],
            shard["scored"]["rows"],
            shard["rejected"]["rows"],
            index["precision"],
            shard["content"],
        )
        for key, shard in index["parts"].items()
    }


def read(file: Location) -> dict[str, ShardScores]:
    """By key. Raises DamagedError, also if the file has gone."""
    with _opened(file) as content:
        index = _index(content)
        body = pa.py_buffer(verified(content.read()))
    tables = [pa.ipc.open_stream(body[stream["offset"] :]).read_all() for stream in index["streams"]]

    def rows_at(place: _Place) -> pa.Table:
        return tables[place.stream].slice(place.start, place.rows)

    return {
        key: ShardScores(rows_at(_Place(**shard["scored"])), rows_at(_Place(**shard["rejected"])), shard["content"])
        for key, shard in index["parts"].items()
    }


@contextmanager
def _opened(file: Location) -> Iterator[pa.NativeFile]:
    try:
        with file.open() as content:
            yield content
    except FileNotFoundError as error:
        raise DamagedError("it has gone") from error


def _index(content: pa.NativeFile) -> Any:
    length = int.from_bytes(content.read(LENGTH_BYTES), "little")
    return json.loads(bytes(verified(content.read(min(length, content.size())))))


@lru_cache
def _schema(encoded: str) -> pa.Schema:
    """One copy of a schema, however many files have it."""
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))
