"""Import a task's parts into cache files, and leave a receipt for the driver to commit."""

import json
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from heads.checksums import DamagedError
from pipelines.base.sealed import verified, with_checksum
from pipelines.base.storage import Location, digest
from pipelines.data.cache import Cache
from pipelines.data.cache_appender import CacheAppender
from pipelines.data.cache_record import Record
from pipelines.data.part import Part, partitions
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
        return digest(part.fingerprint, self.reader.dtype, *self.reader.options.settings())

    def receipt_file(self, parts: list[Part]) -> Location:
        work = [(part.identity, self.fingerprint(part)) for part in parts]
        return self.cache.pending / f"{digest(work, self.reader.spec.model_dump(), self.backbone)}.receipt"

    def receipt(self, parts: list[Part]) -> Receipt | None:
        """None if it is missing or damaged."""
        try:
            rejected = pq.ParquetFile(pa.py_buffer(verified(self.receipt_file(parts).read()))).read()
        except (FileNotFoundError, DamagedError):
            return None
        record = Record.from_json(json.loads(rejected.schema.metadata[b"record"]))
        return Receipt(record, rejected.replace_schema_metadata())

    def run(self, parts: list[Part], device: torch.device) -> None:
        rejected = []
        with CacheAppender(self.cache, self.reader.spec, self.backbone) as appender:
            for part in parts:
                source = str(part.file)
                appender.begin(source, self.fingerprint(part))
                from_path = partitions(part.file).keys() - known_columns(self.reader.spec)  # these change with a move
                for rows in self.reader.rows(part):
                    appender.append(source, rows, [name for name in rows.table.column_names if name in from_path])
                    rejected += [with_source(rows.rejected, source)] if rows.rejected else []
        table = join_rejects(self.reader.spec, rejected)
        receipt = table.replace_schema_metadata({"record": json.dumps(appender.record.to_json())})
        self.receipt_file(parts).write(with_checksum(to_parquet(receipt)))
