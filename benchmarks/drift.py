"""How often drift is reported on real nights: `python -m benchmarks.drift MODEL NIGHTS`.

NIGHTS has a folder of a probability model's features for each date, none of which it was trained on. Each trial
draws some rows from every night, and judges each night against the training rows and the nights before it.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Callable
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from heads.rows.sequences import value_counts
from heads.spec import BAND
from pipelines.api.calls import open_session
from pipelines.base.process_state import READ_ONLY_WARNING
from pipelines.drift import reference
from pipelines.drift.feature_stats import feature_stats
from pipelines.drift.recent import PastNight, RecentNights, Tonight
from pipelines.features.discovery import discover
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import Reader
from pipelines.registry.bundle import Bundle
from pipelines.registry.model_ref import ModelRef
from pipelines.storage.location import Location

TRIALS, SHARES = 50, (0.01, 0.03, 0.1, 0.3, 1)
Change = Callable[[torch.Tensor, np.ndarray], torch.Tensor]  # of a night's features, given which are flagged
CHANGES: dict[str, Change] = {
    "flagged band tripled": lambda rows, flagged: torch.cat([rows, rows[flagged], rows[flagged]]),
    "a tenth of the rows": lambda rows, _: rows[: max(1, len(rows) // 10)],
    "rescaled by 1.1": lambda rows, _: rows * 1.1,
    "channels shuffled": lambda rows, _: rows[:, torch.randperm(rows.shape[1])],
}


class Judge:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._spec, self._head = bundle, bundle.model.spec, bundle.model.head().requires_grad_(False)

    def _scored(self, rows: torch.Tensor) -> pa.Table:
        table = feature_stats(rows, self._bundle.scaling)
        for name, values in self._spec.bands.score_and_band(self._spec.task.logits(self._head, rows, {})).items():
            table = table.append_column(name, values)
        return table

    def flagged(self, rows: torch.Tensor) -> np.ndarray:
        return self._scored(rows)[BAND].to_numpy() == self._spec.headline_band()

    def night(self, rows: torch.Tensor, before: list[PastNight]) -> PastNight:
        scores, tonight = self._scored(rows), date.min + timedelta(len(before))
        drift, bands = (
            reference.compare(self._spec, self._bundle.reference, scores, np.arange(len(rows))),
            value_counts(scores[BAND]),
        )
        drift = drift.with_measures(RecentNights(tonight, before).measures(self._spec, Tonight("", bands, None, set())))
        return PastNight(tonight, "", len(rows), None, bands, drift.drifted, frozenset())


def main() -> None:
    warnings.filterwarnings("ignore", READ_ONLY_WARNING)
    with open_session(None) as session:
        bundle = session.registry.download(session.registry.resolve(ModelRef.parse(sys.argv[1])))
    reader, judge, nights = Reader(bundle.model.spec, ReadOptions()), Judge(bundle), []
    for folder in sorted(Path(sys.argv[2]).iterdir()):
        shards = discover([Location.of(folder)]).shards
        nights.append(torch.cat([rows.features for shard in shards for rows in reader.rows(shard)]))
    torch.manual_seed(0)
    for share in SHARES:
        alarms, measures, judged = Counter[str](), Counter[str](), 0
        for _ in range(TRIALS if share < 1 else 1):
            before: list[PastNight] = []
            for night in nights:
                rows, judged = night[torch.rand(len(night)) < share], judged + 1
                for name, change in CHANGES.items():
                    alarms[name] += bool(judge.night(change(rows, judge.flagged(rows)), before).drifted)
                before.append(judge.night(rows, before))
                alarms["as it is"] += bool(before[-1].drifted)
                measures.update(before[-1].drifted)
        rates = {name: f"{count / judged:.1%}" for name, count in alarms.items()}
        print(f"{judged} nights of about {share * np.mean(list(map(len, nights))):,.0f} rows: {rates} {dict(measures)}")


if __name__ == "__main__":
    main()
