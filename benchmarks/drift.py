"""How often drift is reported on real features: `python -m benchmarks.drift CACHE`, for a probability cache.

Each trial takes the reference from a random half of the rows, and tonight's rows from the other half.
"""

import sys

import numpy as np
import pyarrow as pa
import torch

from pipelines.drift import reference as drift
from pipelines.drift.feature_stats import NAMES, feature_stats
from pipelines.features.discovery import discover
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import Reader
from pipelines.features.specs import make_spec
from pipelines.storage.location import Location

TRIALS = 300
SPEC = make_spec("probability", {})
CHANGES = {
    "unshifted": lambda features: features,
    "rescaled by 1.1": lambda features: features * 1.1,
    "channels shuffled, as by another backbone": lambda features: features[:, torch.randperm(features.shape[1])],
}


def sample(features: torch.Tensor) -> tuple[pa.Table, np.ndarray]:
    return pa.table(list(feature_stats(SPEC, features, {}).numpy().T), NAMES), np.arange(len(features))


def main() -> None:
    reader = Reader(SPEC, ReadOptions())
    shards = discover([Location.of(sys.argv[1])]).shards
    features = torch.cat([rows.features for shard in shards for rows in reader.rows(shard)])
    torch.manual_seed(0)
    for name, change in CHANGES.items():
        for rows in (30, 300, len(features) // 2):
            alarms = 0
            for _ in range(TRIALS):
                past, new = features[torch.randperm(len(features))].chunk(2)
                found = drift.compare(drift.describe(*sample(past)), *sample(change(new[:rows])))
                alarms += found["status"] == "drifted"
            print(f"{name}, {rows} rows: {alarms / TRIALS:.1%}")


if __name__ == "__main__":
    main()
