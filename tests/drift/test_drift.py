from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from pipelines.base.errors import DataError
from pipelines.drift import reference as drift
from pipelines.drift.feature_stats import NAMES, feature_stats
from pipelines.features.specs import make_spec
from pipelines.keys.seen import SeenRows
from pipelines.registry.records import VersionSummary
from tests.support import customers, read, register, score, write

SPEC = make_spec("probability", {})


def sample(features):
    return pa.table(list(feature_stats(SPEC, torch.as_tensor(features), {}).numpy().T), NAMES)


def backbone(seed, rows, rng, copies=1):
    """Embeddings with an offset of the backbone's own, in groups of near-copies."""
    offset = np.random.default_rng(seed).normal(size=64)
    return np.repeat(rng.normal(size=(rows, 64)), copies, 0) + offset, np.repeat(np.arange(rows), copies)


def status(reference, tonight):
    stored = drift.describe(sample(reference[0]), reference[1])
    return drift.compare(stored, sample(tonight[0]), tonight[1])["status"]


@pytest.mark.parametrize(("rows", "copies"), [(20, 1), (200, 1), (50, 20)])
def test_unshifted_data_raises_few_alarms(rows, copies):
    rng = np.random.default_rng(0)
    alarms = [status(backbone(0, 400, rng), backbone(0, rows, rng, copies)) == "drifted" for _ in range(100)]
    assert np.mean(alarms) <= drift.FALSE_ALARM_RATE


def test_a_rescaled_or_swapped_backbone_is_caught():
    rng = np.random.default_rng(0)
    reference, (features, groups) = backbone(0, 400, rng), backbone(0, 200, rng)
    assert status(reference, (features * 1.1, groups)) == "drifted"
    assert {status(reference, backbone(seed, 200, rng)) for seed in range(1, 20)} == {"drifted"}


def test_rounding_is_not_drift_for_unit_length_embeddings():
    rng = np.random.default_rng(0)
    (one, groups), (other, _) = backbone(0, 2000, rng), backbone(0, 2000, rng)
    one, other = (torch.nn.functional.normalize(torch.tensor(features)) for features in (one, other))
    assert status((one.bfloat16(), groups), (other, groups)) == "ok"


@pytest.fixture
def version(session, tmp_path):
    pooled = read("probability", write(tmp_path / "past.parquet", customers(400)))[1]
    bundle = session.registry.download(register(session, "probability"))
    with session.tracker.run("test", "drift") as run:
        return session.registry.add(
            "model",
            replace(bundle, reference=drift.describe(sample(pooled), np.arange(400))),
            SeenRows.of(SPEC, []),
            run,
            "x",
            VersionSummary(),
        )


def test_drift_warns_or_blocks(session, version, tmp_path):
    rows = customers(400)
    assert (
        score(session, version, write(tmp_path / "in.parquet", customers(400, 1)), "out", on_drift="block")["drift"][
            "status"
        ]
        == "ok"
    )
    before = Path("out/scores.parquet").read_bytes()
    write(tmp_path / "in.parquet", rows | {"hidden_states": rows["hidden_states"] * 2})
    with pytest.raises(DataError, match=r"has drifted .* in feature_scale"):
        score(session, version, "in.parquet", "out", on_drift="block")
    assert Path("out/scores.parquet").read_bytes() == before
    result = score(session, version, "in.parquet", "out")
    assert session._store.client.get_run(result["run_id"]).data.tags["riskheads.drift"] == "drifted"


def test_older_rows_do_not_hide_the_drift_of_new_ones_even_on_a_rerun(session, version, tmp_path):
    write(tmp_path / "in/old.parquet", customers(5000, 1))
    assert score(session, version, "in", "out")["drift"]["status"] == "ok"
    rows = customers(100, 2, first=5000)
    write(tmp_path / "in/new.parquet", rows | {"hidden_states": rows["hidden_states"] * 2})
    for _ in range(2):
        with pytest.raises(DataError, match="has drifted"):
            score(session, version, "in", "out", on_drift="block")
