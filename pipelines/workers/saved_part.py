"""One part's scores as the workspace keeps them: every input row, scored or with the reason why not."""

import json
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from heads.rows import REASON
from heads.specs import HeadSpec
from pipelines.base.errors import RiskheadsError
from pipelines.base.storage import Location
from pipelines.data.rejects import to_parquet

FORMAT_VERSION = 1
# Prefixes keep users' columns, such as a label named `danger`, apart from ours.
INPUT, OUTPUT, SIGNATURE = "input:", "output:", "signature:"
GROUP = "group"  # the row's video or customer, hashed


def prefixed(prefix: str, table: pa.Table) -> dict[str, pa.ChunkedArray]:
    return {prefix + name: table[name] for name in table.column_names}


def section(prefix: str, table: pa.Table) -> pa.Table:
    names = [name for name in table.column_names if name.startswith(prefix)]
    return table.select(names).rename_columns([name.removeprefix(prefix) for name in names])


def save(file: Location, scored: list[pa.Table], rejected: list[pa.Table]) -> None:
    """Scored rows come first."""
    reasons = [pa.table(prefixed(INPUT, table.drop_columns(REASON)) | {REASON: table[REASON]}) for table in rejected]
    table = pa.concat_tables(
        [*scored, *reasons] or [pa.table({REASON: pa.array([], pa.string())})], promote_options="permissive"
    )
    counts = [sum(map(len, scored)), sum(map(len, rejected))]
    file.write(to_parquet(table.replace_schema_metadata({"rows": json.dumps(counts)})))


@dataclass(frozen=True, slots=True)
class SavedPart:
    file: Location
    scored: int
    rejected: int

    @classmethod
    def find(cls, file: Location) -> "tuple[SavedPart, pa.Schema] | None":
        """None if the file is absent or its footer damaged: either way, the part is scored again."""
        try:
            with file.open() as content:
                schema = pq.read_schema(content)
            return cls(file, *json.loads(schema.metadata[b"rows"])), schema.remove_metadata()
        except (FileNotFoundError, pa.ArrowInvalid):
            return None

    def read(self) -> pa.Table:
        try:
            with self.file.open() as content:
                return pq.ParquetFile(content, page_checksum_verification=True).read(use_threads=False)
        except (OSError, pa.ArrowInvalid) as error:
            self.file.delete()
            raise RiskheadsError(
                f"The saved scores {self.file} were lost or damaged.", "Run the command again."
            ) from error


def rejects_of(spec: HeadSpec, saved: SavedPart) -> pa.Table:
    rows = saved.read()[saved.scored :]
    inputs = section(INPUT, rows)
    return (
        inputs.select(spec.key_columns(inputs.column_names))
        .append_column(REASON, rows[REASON])
        .replace_schema_metadata()
    )
