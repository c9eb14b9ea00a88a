"""The band that each row of the queue had in earlier scores."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from heads.rows.sequences import column_of
from heads.spec import BAND, HeadSpec
from pipelines.base.errors import UsageError
from pipelines.keys.ids import canonical, is_number, without_padding
from pipelines.keys.row_keys import days_of
from pipelines.scoring import output
from pipelines.scoring.nights import nights_of_one_output, published_nights
from pipelines.storage.location import Location
from pipelines.storage.shard import read_errors


def require_scores(place: Location) -> None:
    if not (published_nights(place) or (output.SCORES.file_in(place).exists() and output.published_by(place))):
        raise UsageError(f"There are no scores at {place}.", "Give --previous what `score` or `nightly` published.")


def earlier_scores(spec: HeadSpec, place: Location, data_digest: str, queue: pa.Table) -> Location:
    """Of a nightly folder: the night before the one that scored this data, or the last whose rows are all earlier."""
    if (file := output.SCORES.file_in(place)).exists():
        return file
    nights, days = nights_of_one_output(place), days_of(spec, queue)
    remedy = f"Give --previous one night's folder, such as {nights[-1].file.parent}."
    if own := [night.date for night in nights if night.provenance.data == data_digest]:
        earlier = (night for night in reversed(nights) if night.date < own[-1])
    elif days:
        earlier = (night for night in reversed(nights) if _ends_before(spec, night.file, pc.max(days)))
    else:
        raise UsageError(f"No night in {place} scored this very data, and its rows have no dates.", remedy)
    if found := next(earlier, None):
        return found.file
    raise UsageError(f"{place} has no night before this data's.", remedy)


def _ends_before(spec: HeadSpec, file: Location, day: pa.Scalar) -> bool:
    with read_errors(file), file.open() as content:
        parquet = pq.ParquetFile(content)
        days = days_of(spec, parquet.read([name for name in parquet.schema_arrow.names if name == spec.columns.date]))
    return bool(days and pc.less(pc.max(days), day).as_py())


def previous_columns(spec: HeadSpec, file: Location, queue: pa.Table) -> dict[str, pa.Array]:
    """A customer's latest row that is no later than this one; a video's highest."""
    columns, score = spec.columns, spec.bands.score_column
    with read_errors(file), file.open() as content:
        parquet = pq.ParquetFile(content)
        names = parquet.schema_arrow.names
        if not {columns.id, score} <= set(names):
            raise UsageError(f"{file} has no scores of a {spec.kind} head.", "Check --previous.")
        earlier = parquet.read([*columns.key_and_group(names), score, BAND])
    by = columns.group if columns.group in set(names) & set(queue.column_names) else columns.id
    has_numbers = any(is_number(table[by].type) for table in (earlier, queue))

    def keys(table: pa.Table) -> pl.DataFrame:
        ids, days = canonical(column_of(table, by or "")), days_of(spec, table)
        day = pa.nulls(len(table), pa.date32()) if days is None else days
        return pl.DataFrame({"id": without_padding(ids) if has_numbers else ids, "day": day}).with_row_index()

    theirs = keys(earlier).with_columns(score=earlier[score].to_numpy())
    pairs = keys(queue).join(theirs, on="id", suffix="_then")
    chosen = pairs.filter((pl.col("day_then") <= pl.col("day")).fill_null(True)).sort("day_then", "score")
    chosen = chosen.unique("index", keep="last")
    rows = np.full(len(queue), -1)
    rows[chosen["index"].to_numpy()] = chosen["index_then"].to_numpy()
    found = earlier.take(pa.array(rows, mask=rows < 0))
    return {"previous_band": column_of(found, BAND), f"previous_{score}": column_of(found, score)}
