"""Rejected rows: kept with their reasons, counted, and fatal past a share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from heads.rows import LABELLED, REASON
from heads.rows.sequences import value_counts
from heads.spec import HeadSpec
from pipelines.base.errors import DataError
from pipelines.base.progress import warn
from pipelines.base.result import Result
from pipelines.keys.ids import concat_unlike
from pipelines.storage.location import Location

SOURCE = "source"


@dataclass(frozen=True)
class Subset:
    """Rows that must keep to the limit on their own, since the others would hide their rejects."""

    what: str
    rows: int
    rejected: pa.Table
    remedy: str = ""


class TooManyRejects(Result):
    rows_in: int
    rows_rejected: int
    rejected: str


def with_source(rejected: pa.Table, source: object) -> pa.Table:
    return rejected.append_column(SOURCE, pa.repeat(str(source), len(rejected)))


def to_parquet(table: pa.Table) -> pa.Buffer:
    content = pa.BufferOutputStream()
    pq.write_table(table, content, write_page_checksum=True, use_dictionary=False)
    return content.getvalue()


def join_rejects(spec: HeadSpec, tables: Iterable[pa.Table]) -> pa.Table:
    tables = list(filter(None, tables))
    if not tables:
        columns = {spec.columns.id: pa.string(), LABELLED: pa.bool_(), REASON: pa.string(), SOURCE: pa.string()}
        return pa.schema(columns).empty_table()
    return concat_unlike(tables)


def enforce_reject_limit(
    rejected: pa.Table, rows_in: int, max_share: float, file: Location, data: object, subsets: Sequence[Subset] = ()
) -> None:
    """Write the rejected rows to `file`, and stop if there are too many or no good ones."""
    file.write(to_parquet(rejected.drop_columns(LABELLED)))
    if not rows_in:
        raise DataError(f"The input {data} is empty: it has no rows.", "Check the job that wrote it.")
    if not len(rejected):
        return
    whole = Subset("rows", rows_in, rejected)
    for subset in (whole, *subsets):
        none_left = subset is whole and len(rejected) == rows_in
        if none_left or len(subset.rejected) > max_share * subset.rows:
            or_allow = "" if none_left else f", or raise --max-rejects (now {max_share:g})"
            raise DataError(
                _summary(subset),
                f"{file} lists them. Fix the rows{or_allow}. {subset.remedy}".strip(),
                TooManyRejects(rows_in=rows_in, rows_rejected=len(rejected), rejected=str(file)),
            )
    warn(f"{_summary(whole)} {file} lists them.")


def _summary(subset: Subset) -> str:
    rejected = subset.rejected
    reason = next(iter(value_counts(rejected[REASON])))
    source = rejected.filter(pc.equal(rejected[REASON], reason))[SOURCE][0]
    return (
        f"{len(rejected):,} of {subset.rows:,} {subset.what} were rejected. "
        f"The commonest reason: {reason}, as in {source}."
    )
