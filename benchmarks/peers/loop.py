"""pyarrow and torch in one process, with pyarrow reading ahead."""

from pathlib import Path

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import torch

from benchmarks.peers.common import BATCH, EPOCHS, Job, values

job = Job.from_arguments()
key, feature, label = job.columns
dataset, head = pyarrow.dataset.dataset(job.data), job.head()
read_ahead = {"batch_readahead": 2, "fragment_readahead": 2}
Path(job.out).mkdir(parents=True)
if job.action == "score":
    head.eval()
    batches = dataset.to_batches(columns=[key, feature], batch_size=4096, **read_ahead)
    scores = [pa.table({key: batch[key], "score": job.score(head, values(batch[feature]))}) for batch in batches]
    pq.write_table(pa.concat_tables(scores), f"{job.out}/scores.parquet")
else:
    optimizer = torch.optim.AdamW(head.parameters(), 3e-4)
    for _ in range(EPOCHS):
        for batch in dataset.to_batches(columns=[feature, label], batch_size=BATCH, **read_ahead):
            job.step(head, optimizer, values(batch[feature]), values(batch[label]))
    torch.save(head.state_dict(), f"{job.out}/weights.pt")
