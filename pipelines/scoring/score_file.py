"""One task's scores as the workspace keeps them: every input row, scored or with the reason why not.

The file has the index's length, the index, and Arrow streams. The index and the streams each end in a checksum.
"""

import base64
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any, Self

import pyarrow as pa

from heads.checksums import DamagedError
from pipelines.storage.location import Location
from pipelines.storage.records import verified, with_checksum

FORMAT_VERSION = 2
LENGTH_BYTES = 8
# Prefixes keep users' columns, such as a label named `danger`, apart from ours.
INPUT, OUTPUT, SIGNATURE = "input:", "output:", "signature:"
PLACE, TIME = "place:", "time"  # where in its video a row is: its time, and a window's frame
LINEAR = "linear"  # the baseline's logit for each class, when evaluating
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
    row_sum: int = 0  # of their hashes, so that neither their order nor their sharing among files counts


@dataclass(frozen=True, slots=True)
class ShardSummary:
    """What the index alone tells of a shard."""

    schema: pa.Schema
    scored: int
    rejected: int
    precision: str
    content: str
    row_sum: int


@dataclass(frozen=True)
class _Place:
    stream: int
    start: int
    rows: int


@dataclass(frozen=True)
class _Part:
    """Where one shard's rows are."""

    scored: _Place
    rejected: _Place
    content: str
    row_sum: int


@dataclass(frozen=True)
class _StreamEntry:
    offset: int  # in bytes, from the first stream
    schema: str  # serialised by Arrow, in base64


@dataclass(frozen=True)
class _Index:
    """The names of its fields, and of theirs, are the stored JSON's keys."""

    parts: dict[str, _Part]
    streams: list[_StreamEntry]
    precision: str

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        parts = {
            key: _Part(_Place(**part["scored"]), _Place(**part["rejected"]), part["content"], part.get("row_sum", 0))
            for key, part in stored["parts"].items()
        }
        streams = [_StreamEntry(stream["offset"], stream["schema"]) for stream in stored["streams"]]
        return cls(parts, streams, stored["precision"])


@dataclass
class _Stream:
    tables: list[pa.Table] = field(default_factory=list)
    rows: int = 0


class _Streams:
    """Tables with the same columns share a stream, which is much quicker to read than many small ones."""

    def __init__(self) -> None:
        self._schemas: list[pa.Schema] = []
        self._streams: list[_Stream] = []

    def add(self, table: pa.Table) -> _Place:
        if table.schema not in self._schemas:
            self._schemas.append(table.schema)
            self._streams.append(_Stream())
        number = self._schemas.index(table.schema)
        stream = self._streams[number]
        place = _Place(number, stream.rows, len(table))
        stream.tables.append(table)
        stream.rows += len(table)
        return place

    def write_to(self, body: pa.BufferOutputStream) -> list[_StreamEntry]:
        entries = []
        for schema, stream in zip(self._schemas, self._streams, strict=True):
            entries.append(_StreamEntry(body.tell(), base64.b64encode(schema.serialize()).decode()))
            with pa.ipc.new_stream(body, schema) as writer:
                writer.write_table(pa.concat_tables(stream.tables).combine_chunks())
        return entries


def write(file: Location, shards: Mapping[str, ShardScores], precision: str) -> None:
    streams = _Streams()
    parts = {}
    for key, shard in shards.items():
        parts[key] = _Part(streams.add(shard.scored), streams.add(shard.rejected), shard.content, shard.row_sum)
    body = pa.BufferOutputStream()
    index = _Index(parts, streams.write_to(body), precision)
    head = with_checksum(json.dumps(asdict(index)).encode())
    file.write(len(head).to_bytes(LENGTH_BYTES, "little") + head + with_checksum(body.getvalue()))


def summaries(file: Location) -> dict[str, ShardSummary]:
    """By key. Raises DamagedError, also if the file has gone."""
    with _opened(file) as content:
        index = _read_index(content)
    schemas = [_schema(stream.schema) for stream in index.streams]
    return {
        key: ShardSummary(
            schemas[part.scored.stream],
            part.scored.rows,
            part.rejected.rows,
            index.precision,
            part.content,
            part.row_sum,
        )
        for key, part in index.parts.items()
    }


def read(file: Location) -> dict[str, ShardScores]:
    """By key. Raises DamagedError, also if the file has gone."""
    with _opened(file) as content:
        index = _read_index(content)
        body = pa.py_buffer(verified(content.read()))
    tables = [pa.ipc.open_stream(body[stream.offset :]).read_all() for stream in index.streams]

    def rows_at(place: _Place) -> pa.Table:
        return tables[place.stream].slice(place.start, place.rows)

    return {
        key: ShardScores(rows_at(part.scored), rows_at(part.rejected), part.content)
        for key, part in index.parts.items()
    }


@contextmanager
def _opened(file: Location) -> Iterator[pa.NativeFile]:
    try:
        with file.open() as content:
            yield content
    except FileNotFoundError as error:
        raise DamagedError("it has gone") from error


def _read_index(content: pa.NativeFile) -> _Index:
    length = int.from_bytes(content.read(LENGTH_BYTES), "little")
    head = content.read(min(length, content.size()))  # a damaged length may be huge
    return _Index.from_json(json.loads(bytes(verified(head))))


@lru_cache
def _schema(encoded: str) -> pa.Schema:
    """One copy of a schema, however many files have it."""
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))
