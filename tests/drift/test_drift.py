from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from pipelines.base.errors import DataError
from pipelines.drift import reference as drift
from pipelines.drift.feature_stats import feature_stats, reference_stats
from pipelines.features.specs import make_spec
from pipelines.keys.seen import SeenRows
from pipelines.quality.scaling import Scaling
from pipelines.registry.model_history import Distribution
from pipelines.registry.records import VersionSummary
from tests.support import customers, read, register, score, write

SPEC = make_spec("probability", {})


def described(features, groups):
    features = torch.as_tensor(features).float()
    scaling = Scaling.fit(features)
    return drift.describe(reference_stats(features, groups, scaling), groups), scaling


def backbone(seed, rows, rng, copies=1):
    """Embeddings with an offset of the backbone's own, in groups of near-copies."""
    offset = np.random.default_rng(seed).normal(size=64)
    return np.repeat(rng.normal(size=(rows, 64)), copies, 0) + offset, np.repeat(np.arange(rows), copies)


def judged(reference, tonight):
    stored, scaling = described(*reference)
    return drift.compare(SPEC, stored, feature_stats(torch.as_tensor(tonight[0]).float(), scaling), tonight[1])


def status(reference, tonight):
    return judged(reference, tonight).status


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


def test_one_huge_channel_hides_no_change_in_the_others():
    rng = np.random.default_rng(0)
    (past, groups), (same, few), (other, _) = backbone(0, 400, rng), backbone(0, 200, rng), backbone(1, 200, rng)
    for features in (past, same, other):
        features[:, 0] = rng.normal(0, 5000, len(features))
    assert status((past, groups), (same, few)) == "ok"
    found = judged((past, groups), (other, few))
    assert "feature_scale" not in found.drifted
    assert [words.split(",")[0][:30] for words in found.findings] == [
        "the features' distance from th",
        "the features have shifted",
    ]


def test_few_wide_training_rows_do_not_make_every_new_row_look_far():
    rng = np.random.default_rng(0)
    past, new = (rng.normal(size=(rows, 8192)) for rows in (40, 300))
    assert status((past, np.arange(40)), (new, np.arange(300))) == "ok"


def of_bands(likely, rows=10_000, reference_rows=8000):
    stored = {"band": Distribution(rows=reference_rows, shares={"unlikely": 0.994, "likely": 0.006})}
    sample = pa.table({"band": ["likely"] * likely + ["unlikely"] * (rows - likely)})
    return drift.compare(SPEC, stored, sample, np.arange(rows))


def test_a_small_band_is_watched_by_ratio_and_in_words():
    assert [of_bands(count).drifted for count in (10, 45, 80, 178)] == [["band_likely"], [], [], ["band_likely"]]
    assert of_bands(178).findings == ["flagged 178, usually 38 to 87 on rows like the training rows"]


@pytest.mark.parametrize("rows", [50, 500, 3000])
def test_chance_alone_seldom_moves_a_band(rows):
    counts = np.random.default_rng(0).binomial(rows, 0.006, 2000)
    alarming = [count for count in np.unique(counts) if of_bands(int(count), rows).drifted]
    assert np.isin(counts, alarming).mean() < 0.003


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
        reference, scaling = described(pooled, np.arange(400))
        return session.registry.add(
            "model",
            replace(bundle, reference=reference, scaling=scaling),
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
    with pytest.raises(DataError, match=r"has drifted .* features' size is 2\.0\d times the usual"):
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
