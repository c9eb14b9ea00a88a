"""A third head, whole: is an item faulty? Run as a script, it is the riskheads command with this head added."""

import numpy as np
import pyarrow as pa
import torch

from heads.catalog import HEADS
from heads.metrics.bootstrap import Assessment
from heads.metrics.ranking import Ranking
from heads.rows.labels import class_indexes
from heads.rows.targets import Targets
from heads.spec import Bands, Columns, Head, Inputs, Labels, Metrics, Task


class ToyInputs(Inputs):
    def prepare(self, table, column, sequences, dtype, problems):
        return table, sequences.padded()[:, 0].float()


class ToyLabels(Labels):
    def class_names(self):
        return ("sound", "faulty")

    def targets(self, table, problems):
        state = class_indexes(table, "state", self.class_names(), problems)
        return Targets({"state": state}, state >= 0)

    def class_of(self, targets):
        return targets["state"]


class ToyTask(Task):
    learning_rate = 0.05

    def build(self):
        return torch.nn.Linear(self.options.width, 1)

    def logits(self, network, features, inputs):
        return {"logit": network(features)[:, 0]}

    def loss_sums(self, logits, targets):
        return torch.nn.functional.softplus(logits["logit"] * (1 - 2 * targets["state"]))[:, None]


class ToyBands(Bands):
    score_column = "fault"

    def score_and_band(self, logits):
        fault = logits["logit"].sigmoid().numpy()
        return {"fault": pa.array(fault), "band": pa.array(np.where(fault > 0.5, "faulty", "sound"))}


class ToyMetrics(Metrics):
    gate = "auroc"

    def assess(self, scores, targets, resamples, options):
        ranking = Ranking(scores["fault"].to_numpy(), targets["state"] == 1, resamples)
        return Assessment({"auroc": ranking.auroc("AUROC")})


COLUMNS = Columns(id="item_id", features={"vector": 1}, labels=("state",))
TOY = Head("toy", COLUMNS, ToyInputs, ToyLabels, ToyTask, ToyBands, ToyMetrics)

if __name__ == "__main__":
    from pipelines.cli.main import main

    HEADS["toy"] = TOY
    main()
