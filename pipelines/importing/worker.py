"""Import a task's shards into cache files, and leave a receipt for the driver to commit."""

import json
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from heads.checksums import DamagedError
from pipelines.base.digest import digest
from pipelines.features.cache.appender import CacheAppender
from pipelines.features.cache.barred import Barred
from pipelines.features.cache.catalog import Cache
from pipelines.features.cache.record import Record
from pipelines.features.reader import Reader
from pipelines.features.rejects import join_rejects, to_parquet, with_source
from pipelines.storage.location import Location
from pipelines.storage.records import verified, with_checksum
from pipelines.storage.shard import Shard, partitions


@dataclass(frozen=True)
class Receipt:
    record: Record
    rejected: pa.Table
    rows_barred: int


@dataclass(frozen=True)
class Importer:
    cache: Cache
    reader: Reader
    backbone: str | None
    barred: Barred = field(default_factory=Barred)

    def fingerprint(self, shard: Shard) -> str:
        """Other options make other rows of the same file."""
        return digest(shard.fingerprint, self.reader.dtype, *self.reader.options.settings())

    def receipt_file(self, shards: list[Shard]) -> Location:
        work = [(shard.identity, self.fingerprint(shard)) for shard in shards]
        name = digest(work, self.reader.spec.settings(), self.backbone, self.barred.digest)
        return self.cache.pending / f"{name}.receipt"

    def receipt(self, shards: list[Shard]) -> Receipt | None:
        """None if it is missing or damaged."""
        try:
            content = verified(self.receipt_file(shards).read())
        except (FileNotFoundError, DamagedError):
            return None
        rejected = pq.ParquetFile(pa.py_buffer(content)).read()
        record = Record.from_json(json.loads(rejected.schema.metadata[b"record"]))
        return Receipt(record, rejected.replace_schema_metadata(), int(rejected.schema.metadata[b"rows_barred"]))

    def run(self, shards: list[Shard], device: torch.device) -> None:
        rejected = []
        with CacheAppender(self.cache, self.reader.spec, self.backbone, self.barred) as appender:
            for shard in shards:
                source = str(shard.file)
                appender.begin(source, self.fingerprint(shard))
                from_path = partitions(shard.file).keys() - self.reader.spec.columns.known  # these change with a move
                for rows in self.reader.rows(shard):
                    incidental = [name for name in rows.table.column_names if name in from_path]
                    appender.append(source, rows, incidental)
                    if rows.rejected:
                        rejected.append(with_source(rows.rejected, source))
        table = join_rejects(self.reader.spec, rejected)
        is_barred = Barred(self.barred.ids).matches(self.reader.spec, table)  # or they would be listed
        footer = {
            "record": json.dumps(appender.record.to_json()),
            "rows_barred": str(appender.rows_barred + is_barred.sum()),
        }
        receipt = table.filter(~is_barred).replace_schema_metadata(footer)
        self.receipt_file(shards).write(with_checksum(to_parquet(receipt)))
