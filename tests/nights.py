"""A fraud team's nights: customers whose one value tells their risk, with labels that follow it."""

from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from scipy.special import expit

import riskheads
from tests.support import register, write

FIRST = date(2020, 1, 1)


def day(number):
    return FIRST + timedelta(number)


def risk_model(session, slope=1.0, noise=0.0, name="fraud", trained_on=None):
    """Calibrated with a slope of one. The second feature is `noise`."""
    weights = {
        "mlp.0.weight": torch.tensor([[slope, noise], [-slope, -noise]]),
        "mlp.0.bias": torch.zeros(2),
        "mlp.3.weight": torch.tensor([[0.0, 0], [1, -1]]),
        "mlp.3.bias": torch.zeros(2),
    }
    trained_on = trained_on or write(Path("past.parquet"), night_rows(-9, 5)[0])
    return register(session, "probability", weights, name, trained_on=trained_on, classes="ok,fraud")


def champion(session, **options):
    version = risk_model(session, **options)
    riskheads.promote(str(version), force=True)
    return version


def night_rows(number, rows=2000, mean=-2.0, truth=lambda logit: logit):
    """The features, and their labels."""
    rng = np.random.default_rng([number + 100, rows])
    pooled = np.stack([rng.normal(mean, 1.5, rows), rng.normal(size=rows)], 1).astype(np.float32)
    keys = {"customer_id": [f"C{number + 100}-{row:05d}" for row in range(rows)], "as_of": [day(number)] * rows}
    return keys | {"pooled": pooled}, keys | {
        "label": np.where(rng.random(rows) < expit(truth(pooled[:, 0])), "fraud", "ok")
    }


class Team:
    def __init__(self, monkeypatch):
        self._monkeypatch, self._labels = monkeypatch, {}
        Path("labels").mkdir()

    def deliver(self, number, **options):
        features, self._labels[number] = night_rows(number, **options)
        return write(Path(f"in/{day(number)}/part.parquet"), features)

    def label(self, number, rows=None):
        write(Path(f"labels/{number}.parquet"), {name: values[:rows] for name, values in self._labels[number].items()})

    def run(self, number, entry="", tonight=None, source="data: 'in/{date}'", **options):
        self._monkeypatch.setenv("RISKHEADS_TODAY", str(day(number if tonight is None else tonight)))
        Path("nightly.yaml").write_text(f"models: [{{name: fraud, {source}, to: out, {entry}}}]")
        return riskheads.nightly("nightly.yaml", date=day(number), **options)

    def night(self, number, entry="", late=None, **options):
        self.deliver(number, **options)
        if late is not None and number - late in self._labels:
            self.label(number - late)
        return self.run(number, entry).models[0]


def scores_of(number, folder="out"):
    return pq.read_table(f"{folder}/date={day(number)}/scores.parquet", partitioning=None)
