"""Files into cache files, on the workers. Each task leaves a receipt, so that running again resumes."""

from dataclasses import dataclass

import pyarrow as pa

from pipelines.base.errors import DataError
from pipelines.features.cache.record import Record
from pipelines.features.rejects import join_rejects
from pipelines.importing.worker import Importer
from pipelines.runtime.pool import run_tasks
from pipelines.runtime.workers import Workers
from pipelines.session import Session
from pipelines.storage.location import DAY, age
from pipelines.storage.shard import Shard, pack
from pipelines.storage.threads import in_threads

TASKS_WANTED = 256
LEAST_TASK_BYTES, MOST_TASK_BYTES = 64 << 20, 2 << 30


@dataclass(frozen=True)
class Converted:
    record: Record
    rejected: pa.Table
    rows_barred: int

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.record.files.values())

    @property
    def rows_in(self) -> int:
        return self.rows + len(self.rejected) + self.rows_barred


def convert(
    session: Session, importer: Importer, shards: list[Shard], title: str, workers: Workers | None = None
) -> Converted:
    """Write `shards` as cache files, except those that an interrupted import has already written."""
    cache = importer.cache
    cache.claim()
    even_share = sum(shard.cost for shard in shards) // TASKS_WANTED
    tasks = pack(shards, min(MOST_TASK_BYTES, max(LEAST_TASK_BYTES, even_share)))
    receipts, present = cache.pending.files(), cache.root.files()
    now = cache.now() if receipts else 0.0

    def is_done(task: list[Shard]) -> bool:
        # An old receipt is not trusted: garbage collection may be about to take its files.
        if not (info := receipts.get(importer.receipt_file(task).name)) or age(info, now) > DAY:
            return False
        receipt = importer.receipt(task)
        return receipt is not None and receipt.record.files.keys() <= present.keys()

    todo = [task for task in tasks if not is_done(task)]
    run_tasks(session.cluster, importer, todo, title, writes_to=cache.root, workers=workers)
    done = list(filter(None, in_threads(importer.receipt, tasks)))
    if len(done) < len(tasks):
        raise DataError(f"Receipts in {cache.pending} were lost or damaged just now.", "Run the command again.")
    rejected = join_rejects(importer.reader.spec, (receipt.rejected for receipt in done))
    return Converted(Record.joined(receipt.record for receipt in done), rejected, sum(one.rows_barred for one in done))
