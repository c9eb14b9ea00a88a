"""Saved scores into one Parquet file, with one type for each column whatever the input files had."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from heads.rows import ColumnError
from heads.rows.sequences import column_of, value_counts
from heads.spec import BAND, HeadSpec
from pipelines.base.errors import DataError, RiskheadsError
from pipelines.drift.check import Sample
from pipelines.features.specs import column_errors
from pipelines.keys.dates import days
from pipelines.keys.ids import as_text
from pipelines.keys.repeats import count_repeats, key_hashes
from pipelines.scoring.output import Provenance
from pipelines.scoring.score_file import INPUT, OUTPUT, section
from pipelines.scoring.store import SavedScores
from pipelines.storage.location import Location

ROW_GROUP_BYTES = 32 << 20
MODEL_COLUMNS = ("model_name", "model_version")


@dataclass(frozen=True)
class Written:
    repeats: int
    bands: dict[str, int]


def write_scores(
    path: Path, spec: HeadSpec, provenance: Provenance, saved: SavedScores, keep: tuple[str, ...], samples: list[Sample]
) -> Written:
    """Also draws the `samples`, so that the saved scores are read once."""
    common = _common_schema(spec, saved)
    no_rows = pa.Table.from_batches([], common)
    keys = spec.columns.key(section(INPUT, no_rows).column_names)
    schema = _published(no_rows, keys, provenance, keep).schema
    hashes, bands, start = [], Counter[str](), 0
    with pq.ParquetWriter(path, schema, use_dictionary=[BAND, *MODEL_COLUMNS], write_page_checksum=True) as writer:
        for table in _row_groups(saved, common):
            rows = _published(table, keys, provenance, keep)
            writer.write_table(rows)
            hashes.append(key_hashes(spec, rows.select(keys)))
            bands.update(value_counts(rows[BAND]))
            for sample in samples:
                sample.draw(table, start)
            start += len(table)
        writer.add_key_value_metadata(provenance.footer())
    if (written := pq.read_metadata(path).num_rows) != saved.scored:
        raise RiskheadsError(
            f"{written:,} rows were staged, but {saved.scored:,} were scored; nothing was published.",
            "Run again with --rescore.",
        )
    return Written(count_repeats(np.concatenate(hashes)), bands)


def _common_schema(spec: HeadSpec, saved: SavedScores) -> pa.Schema:
    sources: dict[str, dict[pa.DataType, Location]] = {}
    schemas = {id(entry.schema): (entry.schema, shard.file) for shard, entry in saved.shards.items() if entry.scored}
    for schema, source in schemas.values():
        for field in schema:
            sources.setdefault(field.name, {})[field.type] = source
    return pa.schema({name: _common_type(spec, name, kinds) for name, kinds in sources.items()})


def _common_type(spec: HeadSpec, name: str, sources: dict[pa.DataType, Location]) -> pa.DataType:
    kinds = [kind for kind in sources if not pa.types.is_null(kind)] or list(sources)
    if len(kinds) == 1:
        return kinds[0]
    if name == f"{INPUT}{spec.columns.date}":
        return pa.date32()
    if name in (f"{INPUT}{spec.columns.id}", f"{INPUT}{spec.columns.group}"):
        # pandas makes floats of integer ids that have a null among them.
        are_numbers = all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds)
        return (
            pa.int64()
            if are_numbers and any(map(pa.types.is_integer, kinds)) and pa.uint64() not in kinds
            else pa.string()
        )
    try:
        return pa.unify_schemas([pa.schema({name: kind}) for kind in kinds], promote_options="permissive")[0].type
    except pa.ArrowException as error:
        if not any(map(pa.types.is_nested, kinds)):
            return pa.string()
        found = ", ".join(f"{kind} in {source}" for kind, source in sources.items())
        raise DataError(
            f"The input files disagree on the type of {name.removeprefix(INPUT)}: {found}.", "Write them with one type."
        ) from error


def _conformed(table: pa.Table, field: pa.Field) -> pa.Array:
    if field.name not in table.column_names:
        return pa.nulls(len(table), field.type)
    if table[field.name].type == field.type:
        return table[field.name]
    name, column = field.name.removeprefix(INPUT), column_of(table, field.name)
    try:
        if field.type == pa.date32():
            return days(column, name)
        return (as_text(column) if field.type == pa.string() else column).cast(field.type)
    except pa.ArrowException as error:
        raise ColumnError(f"{name} doesn't fit the other files' {field.type}: {error}") from error


def _row_groups(saved: SavedScores, common: pa.Schema) -> Iterator[pa.Table]:
    waiting, size = [], 0
    for shard, table in saved.tables():
        if table.schema != common:
            with column_errors(shard.file):
                table = pa.table([_conformed(table, field) for field in common], schema=common)
        waiting.append(table)
        size += table.nbytes
        if size >= ROW_GROUP_BYTES or len(waiting) >= 1000:
            yield pa.concat_tables(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.concat_tables(waiting)


def _published(table: pa.Table, keys: list[str], provenance: Provenance, keep: tuple[str, ...]) -> pa.Table:
    inputs, outputs = section(INPUT, table), section(OUTPUT, table)
    columns = {name: inputs[name] for name in keys} | {name: outputs[name] for name in outputs.column_names}
    columns |= {name: pa.repeat(getattr(provenance, name), len(table)) for name in MODEL_COLUMNS}
    for name in keep:
        if name not in keys and name in inputs.column_names:
            columns[f"input_{name}" if name in columns else name] = inputs[name]
    return pa.table(columns)
