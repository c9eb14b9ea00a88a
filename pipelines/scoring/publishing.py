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
from heads.rows.windows import FRAME
from heads.spec import BAND, HeadSpec
from pipelines.base.errors import DataError, RiskheadsError
from pipelines.drift import sample
from pipelines.drift.check import DriftCheck
from pipelines.features.specs import column_errors
from pipelines.keys.dates import days
from pipelines.keys.ids import as_text
from pipelines.keys.repeats import count_repeats, key_hashes
from pipelines.scoring.alerts import AlertCollector
from pipelines.scoring.output import ALERTS, MODEL_COLUMNS, SCORES, Provenance, Staged
from pipelines.scoring.score_file import GROUP, INPUT, OUTPUT, PLACE, SIGNATURE, TIME, section
from pipelines.scoring.store import SavedScores
from pipelines.storage.location import Location

ROW_GROUP_BYTES = 32 << 20


@dataclass(frozen=True)
class Written:
    repeats: int
    bands: dict[str, int]
    alerts: int | None


def write_scores(
    staged: Staged, spec: HeadSpec, provenance: Provenance, saved: SavedScores, drift: DriftCheck | None
) -> Written:
    """Also shows the rows to `drift`, so that the saved scores are read once."""
    path, common, keep = staged.scores, _common_schema(spec, saved), saved.keep
    alerts = AlertCollector(spec, of_windows=PLACE + FRAME in common.names) if staged.alerts else None
    no_rows = pa.Table.from_batches([], common)
    keys = spec.columns.key(section(INPUT, no_rows).column_names)
    schema = _published(spec, no_rows, keys, provenance, keep).schema
    hashes, bands, start = [], Counter[str](), 0
    with pq.ParquetWriter(path, schema, use_dictionary=[BAND, *MODEL_COLUMNS], write_page_checksum=True) as writer:
        for table in _row_groups(saved, common):
            rows = _published(spec, table, keys, provenance, keep)
            writer.write_table(rows)
            hashes.append(key_hashes(spec, rows.select(keys)))
            bands.update(value_counts(rows[BAND]))
            if drift:
                drift.draw(_drift_measures(spec, table), start)
            start += len(table)
            if alerts:
                alerts.add(rows)
        writer.add_key_value_metadata(provenance.footer(SCORES))
    if (written := pq.read_metadata(path).num_rows) != saved.scored:
        raise RiskheadsError(
            f"{written:,} rows were staged, but {saved.scored:,} were scored; nothing was published.",
            "Run again with --rescore.",
        )
    alert_count = _write_alerts(staged.alerts, alerts.table(), provenance) if alerts and staged.alerts else None
    return Written(count_repeats(np.concatenate(hashes)), bands, alert_count)


def with_one_schema(spec: HeadSpec, saved: SavedScores) -> Iterator[pa.Table]:
    """The saved scores, in order."""
    return _row_groups(saved, _common_schema(spec, saved))


def _write_alerts(path: Path, alerts: pa.Table, provenance: Provenance) -> int:
    pq.write_table(alerts.replace_schema_metadata(provenance.footer(ALERTS)), path, write_page_checksum=True)
    return len(alerts)


def _drift_measures(spec: HeadSpec, table: pa.Table) -> pa.Table:
    measures = section(SIGNATURE, table).append_column(sample.GROUP, table[GROUP])
    for name in (spec.bands.score_column, BAND):
        measures = measures.append_column(name, table[OUTPUT + name])
    return measures


def _common_schema(spec: HeadSpec, saved: SavedScores) -> pa.Schema:
    sources: dict[str, dict[pa.DataType, Location]] = {}
    seen: set[int] = set()  # most shards share one schema object, and comparing those is slow
    for shard, summary in saved.shards.items():
        if summary.scored and id(summary.schema) not in seen:
            seen.add(id(summary.schema))
            for field in summary.schema:
                sources.setdefault(field.name, {})[field.type] = shard.file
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
        fit_int64 = are_numbers and any(map(pa.types.is_integer, kinds)) and pa.uint64() not in kinds
        return pa.int64() if fit_int64 else pa.string()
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


def _published(
    spec: HeadSpec, table: pa.Table, keys: list[str], provenance: Provenance, keep: tuple[str, ...]
) -> pa.Table:
    inputs, place, outputs = section(INPUT, table), section(PLACE, table), section(OUTPUT, table)
    if place.num_columns and spec.columns.group:
        keys = [*keys, spec.columns.group]
    columns = {name: inputs[name] for name in keys}
    columns |= {name: place[name] for name in (FRAME, TIME) if name in place.column_names}
    columns |= {name: outputs[name] for name in outputs.column_names}
    columns |= {name: pa.repeat(getattr(provenance, name), len(table)) for name in MODEL_COLUMNS}
    for name in keep:
        if name not in keys and name in inputs.column_names:
            columns[f"input_{name}" if name in columns else name] = inputs[name]
    return pa.table(columns)
