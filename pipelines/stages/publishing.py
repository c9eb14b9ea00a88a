"""Saved scores into one Parquet file, which replaces the earlier one in a single step."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from heads.rows import ColumnError
from heads.sequences import column_of, value_counts
from heads.specs import HeadSpec
from heads.specs.base import BAND
from pipelines.adapters.registry import Version
from pipelines.base.errors import DataError, RiskheadsError, UsageError
from pipelines.base.storage import STAGED_NAME, Location
from pipelines.data.dates import as_dates
from pipelines.data.part import digest_of, reading
from pipelines.data.repeats import count_repeats, quick_hashes
from pipelines.data.specs import blaming
from pipelines.stages.drift_sample import Sample
from pipelines.stages.score_store import SavedScores
from pipelines.workers.saved_part import INPUT, OUTPUT, section

FORMAT_VERSION = 1
FILE_NAME = "scores.parquet"
FOOTER_KEY = "riskheads.scores"
ROW_GROUP_BYTES = 32 << 20


@dataclass(frozen=True)
class Written:
    repeats: int
    bands: dict[str, int]


def scores_file(out: Location) -> Location:
    return out if out.name.lower().endswith(".parquet") and not (out / FILE_NAME).exists() else out / FILE_NAME


def published_by(out: Location) -> dict[str, Any] | None:
    """Which model's scores are at `out`, if any are. Refuses a place that holds somebody else's files."""
    file = scores_file(out)
    remedy = "Published scores get a place of their own, and we replace no file but ours. Choose another --to."
    if file != out:
        if out.info().is_file or out.name.lower().endswith((".csv", ".tsv", ".json", ".jsonl", ".xlsx")):
            raise UsageError(f"Scores are Parquet, and can't go in {out}.", "Give --to a folder or a .parquet file.")
        inside = (entry.base_name for entry in out.entries())
        if strays := [name for name in inside if name != FILE_NAME and name[0] != "."]:
            raise UsageError(f"{out} holds {strays[0]}, which riskheads did not write.", remedy)
    if not file.exists():
        return None
    try:
        with reading(file), file.open() as content:
            stamp: dict[str, Any] = json.loads((pq.read_metadata(content).metadata or {})[FOOTER_KEY.encode()])
    except (KeyError, DataError) as error:
        raise UsageError(f"{file} is not a scores file that riskheads wrote.", remedy) from error
    return stamp


def clear_leftovers(out: Location, older_than: float) -> None:
    """A kill can leave a staged file beside the scores when the workspace is on another filesystem."""
    for info in scores_file(out).parent.entries() if out.is_local else ():
        if STAGED_NAME.fullmatch(info.base_name) and info.mtime_ns / 1e9 < older_than:
            out.at(info.path).delete()


def write_scores(
    path: Path, spec: HeadSpec, version: Version, saved: SavedScores, keep: tuple[str, ...], samples: list[Sample]
) -> Written:
    """Also draws the `samples`, so that the saved scores are read once."""
    stamp = json.dumps({"format_version": FORMAT_VERSION, **version.names(), "data": digest_of(saved.parts)})
    common = _common_schema(spec, saved)
    keys = spec.key_columns(section(INPUT, common.empty_table()).column_names)
    schema = _published(common.empty_table(), keys, version, keep).schema
    hashes, bands, start = [], Counter[str](), 0
    text = [field.name for field in schema if field.name in (BAND, *version.names())]
    with pq.ParquetWriter(path, schema, use_dictionary=text, write_page_checksum=True) as writer:
        for table in _row_groups(saved, common):
            rows = _published(table, keys, version, keep)
            writer.write_table(rows)
            hashes.append(quick_hashes(rows.select(keys)))
            bands.update(value_counts(rows[BAND]))
            for sample in samples:
                sample.draw(table, start)
            start += len(table)
        writer.add_key_value_metadata({FOOTER_KEY: stamp})
    if (written := pq.read_metadata(path).num_rows) != saved.scored:
        raise RiskheadsError(
            f"{written:,} rows were staged, but {saved.scored:,} were scored; nothing was published.",
            "Run again with --rescore.",
        )
    return Written(count_repeats(np.concatenate(hashes)), bands)


def _common_schema(spec: HeadSpec, saved: SavedScores) -> pa.Schema:
    sources: dict[str, dict[pa.DataType, Location]] = {}
    schemas = {id(entry.schema): (entry.schema, part.file) for part, entry in saved.parts.items() if entry.scored}
    for schema, source in schemas.values():
        for field in schema:
            kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
            sources.setdefault(field.name, {})[kind] = source
    return pa.schema({name: _common_type(spec, name, kinds) for name, kinds in sources.items()})


def _common_type(spec: HeadSpec, name: str, sources: dict[pa.DataType, Location]) -> pa.DataType:
    kinds = list(sources)
    if name == f"{INPUT}{spec.date_column}" and len(kinds) > 1:
        return pa.date32()
    if name == INPUT + spec.id_column and any(map(pa.types.is_integer, kinds)):
        kinds = [kind for kind in kinds if not pa.types.is_floating(kind)]  # pandas makes floats of ids with a null
    try:
        return pa.unify_schemas([pa.schema({name: kind}) for kind in kinds], promote_options="permissive")[0].type
    except pa.ArrowException as error:
        found = ", ".join(f"{kind} in {source}" for kind, source in sources.items())
        raise DataError(
            f"The input files disagree on the type of {name.removeprefix(INPUT)}: {found}.", "Write them with one type."
        ) from error


def _conformed(table: pa.Table, field: pa.Field) -> pa.Array:
    if field.name not in table.column_names:
        return pa.nulls(len(table), field.type)
    try:
        column = column_of(table, field.name)
        return (
            as_dates(column, field.name.removeprefix(INPUT)) if field.type == pa.date32() else column.cast(field.type)
        )
    except pa.ArrowException as error:
        raise ColumnError(
            f"{field.name.removeprefix(INPUT)} doesn't fit the other files' {field.type}: {error}"
        ) from error


def _row_groups(saved: SavedScores, common: pa.Schema) -> Iterator[pa.Table]:
    waiting, size = [], 0
    for part, table in saved.tables():
        if table.schema != common:
            with blaming(part.file):
                table = pa.table([_conformed(table, field) for field in common], schema=common)
        waiting.append(table)
        size += table.get_total_buffer_size()
        if size >= ROW_GROUP_BYTES or len(waiting) >= 1000:
            yield pa.concat_tables(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.concat_tables(waiting)


def _published(table: pa.Table, keys: list[str], version: Version, keep: tuple[str, ...]) -> pa.Table:
    inputs, outputs = section(INPUT, table), section(OUTPUT, table)
    columns = {name: inputs[name] for name in keys} | {name: outputs[name] for name in outputs.column_names}
    columns |= {name: pa.repeat(value, len(table)) for name, value in version.names().items()}
    for name in keep:
        if name not in keys and name in inputs.column_names:
            columns[f"input_{name}" if name in columns else name] = inputs[name]
    return pa.table(columns)
