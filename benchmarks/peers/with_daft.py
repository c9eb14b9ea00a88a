"""Daft's native runner, with the head in a stateful batch function."""

import daft

from benchmarks.peers.common import BATCH, Job, values

job = Job.from_arguments()
key, feature, _ = job.columns


@daft.cls
class Scorer:
    def __init__(self) -> None:
        self.head = job.head().eval()

    @daft.method.batch(return_dtype=daft.DataType.float32(), batch_size=4096 if job.kind == "pooled" else BATCH)
    def score(self, features: daft.Series):
        return job.score(self.head, values(features.to_arrow()))


daft.read_parquet(job.data).select(key, Scorer().score(daft.col(feature)).alias("score")).write_parquet(job.out)
