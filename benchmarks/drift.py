"""How often drift is reported on real features: `python -m benchmarks.drift CACHE`, for a probability cache.

Each trial takes the reference from a random half of the rows, and tonight's rows from the other half.
"""

import sys

import numpy as np
import pyarrow as pa
import torch

from pipelines.base.storage import Location
from pipelines.data.discovery import discover
from pipelines.data.read_options import ReadOptions
from pipelines.data.reader import Reader
from pipelines.data.specs import make_spec
from pipelines.stages import drift
from pipelines.workers.signature import NAMES, signature

TRIALS = 300
SPEC = make_spec("probability", {})
CHANGES = {
    "unshifted": lambda features: features,
    "rescaled by 1.1": lambda features: features * 1.1,
    "channels shuffled, as by another backbone": lambda features: features[:, torch.randperm(features.shape[1])],
}


def sample(features: torch.Tensor) -> tuple[pa.Table, np.ndarray]:
    return pa.table(list(signature(SPEC, features, {}).numpy().T), NAMES), np.arange(len(features))


def main() -> None:
    reader = Reader(SPEC, ReadOptions())
    parts = discover([Location.of(sys.argv[1])]).parts
    features = torch.cat([rows.features for part in parts for rows in reader.rows(part)])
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
