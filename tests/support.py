"""Small inputs, and short ways to call the stages on them."""

import json
import os
import subprocess
import sys
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
import torch

import riskheads
from heads.rows.sequences import tensor_to_lists
from pipelines.adoption import driver as registering
from pipelines.features.compatibility import fit_to_data
from pipelines.features.discovery import discover
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import Reader
from pipelines.features.specs import make_spec
from pipelines.importing import driver as importing
from pipelines.registry.model_ref import ModelRef
from pipelines.scoring import driver as scoring
from pipelines.scoring.worker import ScoreOptions
from pipelines.storage.location import Location
from pipelines.training.checkpoint import RunFolder
from pipelines.training.plan import plan_rows
from pipelines.training.recipe import make_recipe
from pipelines.training.request import check_inputs

ROOT = Path(__file__).parents[1]
WIDTH = 16
CLASSES = ["unlikely", "ambiguous", "likely"]
COMMAND = [sys.executable, "-m", "pipelines"]
at = Location.of


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def golden(name):
    return safetensors.torch.load_file(ROOT / f"tests/golden/{name}.safetensors")


def clips(rows=40, seed=0, width=WIDTH, first=0):
    """Four clips a video. The first feature rises as the event nears."""
    rng, index = np.random.default_rng(seed), np.arange(first, first + rows)
    last = np.where(index // 4 % 2, 3.6 - index % 4, np.inf)
    tta = (last[:, None] + np.arange(7, -1, -1) / 10).astype(np.float32)
    features = rng.standard_normal((rows, 8, width), np.float32)
    features[..., 0] += 4 * np.exp(-tta / 2)
    return {
        "clip_id": [f"clip-{number:06d}" for number in index],
        "video_id": [f"video-{number // 4}" for number in index],
        "belief_content": features,
        "valid_frames": np.arange(8) >= (index % 3)[:, None],
        "tta": tta,
    }


def customers(rows=60, seed=0, width=WIDTH, first=0):
    """Six positions, of which `tx_length` are transactions. The first feature tells the class."""
    rng = np.random.default_rng(seed)
    label = rng.integers(0, 3, rows)
    states = rng.standard_normal((rows, 6, width), np.float32)
    states[..., 0] += label[:, None] - 1
    return {
        "customer_id": np.arange(first, first + rows),
        "as_of": [date(2026, 1, 13)] * rows,
        "hidden_states": states,
        "tx_length": rng.integers(2, 6, rows),
        "label": [CLASSES[index] for index in label],
    }


def as_table(columns):
    nested = {name for name, values in columns.items() if isinstance(values, np.ndarray) and values.ndim > 1}
    return pa.table({name: tensor_to_lists(values) if name in nested else values for name, values in columns.items()})


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(columns if isinstance(columns, pa.Table) else as_table(columns), path, **options)
    return path


def write_and_interrupt(file):
    with file.staged() as staged:
        staged.write_bytes(b"half")
        raise KeyboardInterrupt


def as_clips(rows):
    if not rows.windows:
        return rows.features
    return rows.features.cpu()[rows.windows.index()] * torch.from_numpy(rows.windows.inside())[..., None]


def read(head, path, **options):
    """Every accepted row's other columns and features, and every rejected row's reason by id."""
    data, read_options = discover([at(path)]), ReadOptions(**options)
    spec, _ = fit_to_data(make_spec(head, {}), data, read_options)
    batches = [rows for shard in data.shards for rows in Reader(spec, read_options).rows(shard)]
    rejected = [row for rows in batches if rows.rejected for row in rows.rejected.to_pylist()]
    table = pa.concat_tables((rows.table for rows in batches), promote_options="permissive")
    features = [as_clips(rows) for rows in batches if len(rows.table)]
    features = torch.cat(features) if len({some.shape[1:] for some in features}) == 1 else features
    return table, features, {row[spec.columns.id]: row["reason"] for row in rejected}


def import_(session, head, source, cache, dtype=None, head_options=None, on_overwrite=None, **options):
    spec, read = make_spec(head, head_options or {}), ReadOptions(**options)
    request = importing.ImportRequest(spec, [at(source)], at(cache), read, dtype, on_overwrite=on_overwrite)
    return importing.import_sources(session, request)


def forget(cache, *sources):
    return riskheads.forget(cache, source=sources)


def random_weights(head, seed=0, width=WIDTH, **options):
    torch.manual_seed(seed)
    small = {"hidden": 16} if head == "danger" else {"mlp_hidden": 8}
    return make_spec(head, small | options).with_width(width).task.build().state_dict()


def knowing_weights(strength):
    """A probability head that reads the class off the first feature, and is surer the greater `strength`."""
    weights = {name: torch.zeros_like(value) for name, value in random_weights("probability").items()}
    weights["mlp.0.weight"][:2, 0] = torch.tensor([1.0, -1.0])
    weights["mlp.3.weight"][:, :2] = torch.tensor([[-1.0, 1], [0, 0], [1, -1]]) * strength
    weights["mlp.3.bias"][1] = strength / 2
    return weights


def register(session, head, weights=None, name="model", backbone=None, trained_on=None, **options):
    file = Path(session.workspace.logs.parent.path, "weights.safetensors")
    safetensors.torch.save_file(weights or random_weights(head), file)
    number = registering.register(session, head, at(file), name, backbone, options, trained_on and at(trained_on))[
        "model_version"
    ]
    return session.registry.resolve(ModelRef(name, number))


def score(session, version, data, out, rescore=False, on_drift="warn", accept_drift=False, **options):
    request = scoring.ScoreRequest(at(data), at(out), ScoreOptions(**options), rescore, None, on_drift, accept_drift)
    return scoring.score(session, version, request)


def start(*arguments, prefix=(), env=None, **options):
    line = [*prefix, *COMMAND, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment, **options)


def finish(process, code=0):
    """What the command printed on stdout, which must be one JSON object."""
    try:
        out, err = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == code, err
    assert "Traceback" not in err
    return json.loads(out)


def command(*arguments, code=0, **options):
    return finish(start(*arguments, "--json", **options), code)


def job_for(session, request, folder):
    inputs, folder = check_inputs(request), RunFolder(at(folder))
    return make_recipe(request, inputs, plan_rows(session, request, inputs, folder, "0" * 32), folder).job
