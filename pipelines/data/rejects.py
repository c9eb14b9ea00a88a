"""Rejected rows: kept with their reasons, counted, and fatal past a share."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from heads.rows import REASON
from heads.sequences import column_of, value_counts
from heads.specs import HeadSpec
from pipelines.base.errors import DataError
from pipelines.base.progress import warn
from pipelines.base.storage import Location
from pipelines.data.keys import as_text

SOURCE = "source"


def with_source(rejected: pa.Table, source: object) -> pa.Table:
    return rejected.append_column(SOURCE, pa.repeat(str(source), len(rejected)))


def to_parquet(table: pa.Table) -> pa.Buffer:
    content = pa.BufferOutputStream()
    pq.write_table(table, content, write_page_checksum=True, use_dictionary=False)
    return content.getvalue()


def join_rejects(spec: HeadSpec, tables: Iterable[pa.Table]) -> pa.Table:
    tables = list(tables)
    if not tables:
        return pa.schema(dict.fromkeys([spec.id_column, REASON, SOURCE], pa.string())).empty_table()
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException:  # ids of different types in different files
        texts = [pa.table({name: as_text(column_of(table, name)) for name in table.column_names}) for table in tables]
        return pa.concat_tables(texts, promote_options="default")


def settle_rejects(rejected: pa.Table, rows_in: int, max_share: float, file: Location, data: object) -> None:
    """Write the rejected rows to `file`, and stop if there are too many or no good ones."""
    file.write(to_parquet(rejected))
    if not rows_in:
        raise DataError(f"The input {data} is empty: it has no rows.", "Check the job that wrote it.")
    if not len(rejected):
        return
    reason = next(iter(value_counts(rejected[REASON])))
    source = rejected.filter(pc.equal(rejected[REASON], reason))[SOURCE][0]
    summary = f"{len(rejected):,} of {rows_in:,} rows were rejected. The commonest reason: {reason}, as in {source}."
    if len(rejected) == rows_in or len(rejected) > max_share * rows_in:
        or_allow = f", or raise --max-rejects (now {max_share:g})" if len(rejected) < rows_in else ""
        raise DataError(
            summary,
            f"{file} lists them. Fix the rows{or_allow}.",
            {"rows_in": rows_in, "rows_rejected": len(rejected), "rejected": str(file)},
        )
    warn(f"{summary} {file} lists them.")
