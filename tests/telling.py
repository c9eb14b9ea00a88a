"""Customers whose one value tells their score, so that a test can say exactly what must be published."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from tests.support import register, write


def telling_model(session, strength=1.0, **options):
    eye, zeros = torch.eye(3), torch.zeros(3)
    weights = {
        "mlp.0.weight": eye * strength,
        "mlp.0.bias": zeros,
        "mlp.3.weight": eye.clone(),
        "mlp.3.bias": zeros + 0,
    }
    return register(session, "probability", weights, **options)


def columns_of(values):
    """From a dictionary of id to value."""
    return {"customer_id": list(values), "pooled": np.array([[0, 0, value] for value in values.values()], np.float32)}


def write_values(path, values, **more):
    return write(Path(path), columns_of(values) | more)


def valued(ids, value=1.0):
    return dict.fromkeys(ids, value)


def published(out, strength=1.0):
    """The (id, value) pairs that the scores at `out` stand for, sorted."""
    with pa.OSFile(f"{out}/scores.parquet") as file:
        return told_by(pq.read_table(file), strength)


def told_by(scores, strength):
    chances = scores["score"].to_numpy().astype(np.float64)
    values = (np.log(2 * chances / (1 - chances)) / strength).round(3)
    return sorted(zip(scores["customer_id"].to_pylist(), values.tolist(), strict=True))


def pairs(*dictionaries):
    return sorted(pair for values in dictionaries for pair in values.items())
