"""Rows out of the Parquet files that we wrote: scores, alerts and rejected rows. Each file changes in one step."""

from collections.abc import Sequence

import pyarrow.parquet as pq

from heads.spec import BAND
from pipelines.base.errors import UsageError
from pipelines.base.progress import warn
from pipelines.forgetting.selection import Selection
from pipelines.scoring import output
from pipelines.scoring.output import MODEL_COLUMNS
from pipelines.storage.location import Location
from pipelines.storage.shard import read_errors

KINDS = (output.SCORES, output.ALERTS)


def published_files(places: Sequence[Location]) -> list[Location]:
    """At any depth. Refuses a place that has none."""
    found = []
    for place in places:
        if place.info().is_file:
            files = [place]
        else:
            names = [kind.file_name for kind in KINDS]
            files = [place.at(info.path) for info in place.entries(recursive=True) if info.base_name in names]
        if not files:
            raise UsageError(f"There are no scores or alerts in {place}.", "Check --scores.")
        for file in files:
            _require_ours(file)
        found += files
    return list(dict.fromkeys(found))


def _require_ours(file: Location) -> None:
    with read_errors(file), file.open() as content:
        footer = pq.read_metadata(content).metadata or {}
    if not any(kind.footer_key.encode() in footer for kind in KINDS):
        raise UsageError(
            f"{file} is not a file of scores or alerts that riskheads wrote.", "We change no file but ours."
        )
    file.require_writable("Its rows can't be taken out.")


def warn_if_without(column: str, files: Sequence[Location]) -> None:
    """Their clips are found through the cache, which doesn't have all these videos."""
    for file in files:
        with read_errors(file), file.open() as content:
            if column not in pq.read_schema(content).names:
                warn(f"{file} has no {column}; to reach videos that the cache no longer has, forget their clips' ids")
                return


def remove_rows(file: Location, selection: Selection, scratch: Location | None = None) -> int:
    """Returns how many. A file that loses them all stays, empty, for its readers' sake."""
    with read_errors(file), file.open() as content:
        parquet = pq.ParquetFile(content, page_checksum_verification=True)
        schema, groups = parquet.schema_arrow, range(parquet.num_row_groups)
        keys = selection.columns_among(schema.names)
        leaving = [selection.matches(parquet.read_row_group(group, keys)) for group in groups] if keys else []
        if not (count := sum(int(rows.sum()) for rows in leaving)):
            return 0
        footer = {key: value for key, value in parquet.metadata.metadata.items() if key != b"ARROW:schema"}
        options = {"use_dictionary": [BAND, *MODEL_COLUMNS], "write_page_checksum": True}
        with file.staged(scratch) as staged, pq.ParquetWriter(staged, schema, **options) as writer:
            for group, rows in zip(groups, leaving, strict=True):
                if not rows.all():
                    writer.write_table(parquet.read_row_group(group).filter(~rows))
            writer.add_key_value_metadata(footer)
    return count
