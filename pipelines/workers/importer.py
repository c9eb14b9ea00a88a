"""Import a task's parts into cache files, and leave a receipt for the driver to commit."""

import json
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from pipelines.base.storage import Location, digest
from pipelines.data.cache import Cache, Record
from pipelines.data.cache_appender import CacheAppender
from pipelines.data.part import Part, partitions, reading
from pipelines.data.read_options import known_columns
from pipelines.data.reader import Reader
from pipelines.data.rejects import join_rejects, to_parquet, with_source


@dataclass(frozen=True)
class Receipt:
    record: Record
    rejected: pa.Table


@dataclass(frozen=True)
class Importer:
    cache: Cache
    reader: Reader
    backbone: str | None

    def fingerprint(self, part: Part) -> str:
        """Other options make other rows of the same file."""
        options = self.reader.options
        return digest(part.fingerprint, self.reader.dtype, options.columns, options.shape)

    def receipt_file(self, parts: list[Part]) -> Location:
        work = [(part.identity, self.fingerprint(part)) for part in parts]
        return self.cache.pending / f"{digest(work, self.reader.spec.model_dump(), self.backbone)}.receipt"

    def receipt(self, parts: list[Part]) -> Receipt:
        file = self.receipt_file(parts)
        with reading(file), file.open() as content:
            rejected = pq.ParquetFile(content).read()
        return Receipt(Record(**json.loads(rejected.schema.metadata[b"record"])), rejected.replace_schema_metadata())

    def run(self, parts: list[Part], device: torch.device) -> None:
        rejected = []
        with CacheAppender(self.cache, self.reader.spec, self.backbone) as appender:
            for part in parts:
                source, fingerprint = str(part.file), self.fingerprint(part)
                appender.record.add_source(source, fingerprint)
                from_path = partitions(part.file).keys() - known_columns(self.reader.spec)  # these change with a move
                for rows in self.reader.rows(part):
                    incidental = [name for name in rows.table.column_names if name in from_path]
                    appender.append(source, fingerprint, rows, incidental)
                    rejected += [with_source(rows.rejected, source)] if rows.rejected else []
        table = join_rejects(self.reader.spec, rejected)
        self.receipt_file(parts).write(
            to_parquet(table.replace_schema_metadata({"record": json.dumps(vars(appender.record))}))
        )
