"""A third head, whole: is an item faulty? Run as a script, it is the riskheads command with this head added."""

from typing import ClassVar

import numpy as np
import pyarrow as pa
import torch

from heads.metrics.bootstrap import Assessment
from heads.specs import SPECS, HeadSpec
from heads.specs.base import Targets, class_indexes


class ToySpec(HeadSpec):
    kind = "toy"
    id_column = "item_id"
    feature_columns: ClassVar = {"vector": 1}
    label_columns = ("state",)
    score_column = "fault"
    width_option = "size"
    gate_metric = "auroc"
    learning_rate = 0.05

    size: int | None = None

    def prepare(self, table, column, sequences, dtype, problems):
        return table, sequences.padded()[:, 0].float()

    def class_names(self):
        return ("sound", "faulty")

    def targets(self, table, problems):
        state = class_indexes(table, "state", self.class_names(), problems)
        return Targets({"state": state}, state >= 0)

    def class_of(self, targets):
        return targets["state"]

    def build(self):
        return torch.nn.Linear(self.size, 1)

    def logits(self, head, features, inputs):
        return {"logit": head(features)[:, 0]}

    def loss_sums(self, logits, targets):
        return torch.nn.functional.softplus(logits["logit"] * (1 - 2 * targets["state"]))[:, None]

    def verdicts(self, logits):
        fault = logits["logit"].sigmoid().numpy()
        return {"fault": pa.array(fault), "band": pa.array(np.where(fault > 0.5, "faulty", "sound"))}

    def assess(self, scores, targets, resamples, options):
        from heads.metrics.ranking import Ranking

        return Assessment(
            {"auroc": Ranking(scores["fault"].to_numpy(), targets["state"] == 1, resamples).auroc("AUROC")}
        )


if __name__ == "__main__":
    from pipelines.cli.main import main

    SPECS["toy"] = ToySpec
    main()
