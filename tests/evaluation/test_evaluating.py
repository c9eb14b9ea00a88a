import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn import metrics as sk

from pipelines.base.errors import DataError, PromotionRefused, UsageError
from pipelines.evaluation.driver import evaluate
from pipelines.evaluation.held_out import EvaluateRequest
from pipelines.promotion import driver as promoting
from pipelines.registry.model_ref import ModelRef
from tests.support import (
    CLASSES,
    as_table,
    at,
    clips,
    customers,
    knowing_weights,
    random_weights,
    register,
    score,
    write,
)

ROWS = customers(600) | {"region": ["<script>$a$", "south"] * 300}


@pytest.fixture
def on(session, tmp_path):
    return EvaluateRequest(at(write(tmp_path / "in.parquet", ROWS)))


def having_seen(session, head, weights, rows):
    return register(session, head, weights, trained_on=write(Path("seen.parquet"), rows))


def test_figures_are_scikit_learns_on_the_published_scores(session, on):
    version = register(session, "probability", knowing_weights(2))
    result = evaluate(session, version, replace(on, by="region"))
    score(session, version, "in.parquet", "out")
    scores, labels = pq.read_table("out").to_pandas(), np.array([CLASSES.index(name) for name in ROWS["label"]])
    assert result["metrics"]["auroc"] == pytest.approx(sk.roc_auc_score(labels == 2, scores["score"]))
    assert result["metrics"]["log_loss"] == pytest.approx(
        sk.log_loss(labels, scores[[f"p_{name}" for name in CLASSES]]), abs=1e-6
    )
    assert result["slices"]["south"]["metrics"]["auroc"] == pytest.approx(
        sk.roc_auc_score(labels[1::2] == 2, scores["score"][1::2])
    )
    assert result["confusion"]["likely"]["likely"] == ((labels == 2) & (scores["band"] == "likely")).sum()
    page = Path(result["report"]).read_text()
    assert "&lt;script&gt;$a$" in page
    assert not re.search(r"<script|(src|href)=\"(?!data:)", page)
    assert [file.path for file in session._store.client.list_artifacts(result["run_id"])] == ["report.html"]


def test_seen_videos_are_left_out_in_whatever_file_they_turn_up(session, tmp_path):
    version = having_seen(session, "danger", random_weights("danger", n_hazards=2), clips(8))
    renamed = clips(80) | {"clip_id": list(range(80)), "hazard": [0, None] * 40}
    result = evaluate(session, version, EvaluateRequest(at(write(tmp_path / "in.parquet", renamed))))
    assert (result["rows_seen"], result["rows_evaluated"], result["groups"]) == (8, 72, 18)
    assert all(result["metrics"][name] is not None for name in ("auroc", "frame_auroc", "hazard_accuracy", "recall"))
    with pytest.raises(DataError, match=r"All 8 labelled rows .* were used to train"):
        evaluate(session, version, EvaluateRequest(at(write(tmp_path / "in.parquet", clips(8)))))


def test_late_labels_replace_those_beside_the_features(session, on, tmp_path):
    (tmp_path / "late.csv").write_text(
        "customer_id;as_of;label\n" + "".join(f"{n};13.01.2026;likely\n" for n in range(20))
    )
    result = evaluate(session, register(session, "probability"), replace(on, labels=at("late.csv")))
    assert (result["rows_evaluated"], result["rows_unlabelled"], result["metrics"]["auroc"]) == (20, 580, None)
    assert "20 of 20 are positive" in result["details"]["auroc"]["undefined"]


def test_only_a_better_model_is_promoted(session, on):
    def attempt(weights):
        return promoting.promote(session, register(session, "probability", weights), on, unseen=True)

    with pytest.raises(PromotionRefused, match="not better than the trivial baseline"):
        attempt(random_weights("probability"))
    assert attempt(knowing_weights(0.5))["evidence"]["against"] == "the trivial baseline"
    assert attempt(knowing_weights(3))["promoted"]
    for strength in (3.00001, 1):
        with pytest.raises(
            PromotionRefused, match=r"not better than model/3 with 95% confidence.\nlog_loss: 0\.\d+ against"
        ):
            attempt(
                knowing_weights(strength)
                if strength == 1
                else knowing_weights(3) | {"mlp.0.bias": knowing_weights(3)["mlp.0.bias"] - 1e-30}
            )
    [model] = promoting.list_models(session, "model")["models"]
    assert model["aliases"] == {"champion": 3, "challenger": 5}
    assert [(move["from"], move["to"], move["evidence"]["rows"]) for move in model["promotions"]] == [
        (None, 2, 600),
        (2, 3, 600),
    ]


def test_the_comparison_leaves_out_what_either_has_seen(session, on):
    champion = having_seen(session, "probability", knowing_weights(0.2), as_table(ROWS)[:595])
    promoting.promote(session, champion, None)
    with pytest.raises(PromotionRefused, match="has 5 unseen"):
        promoting.promote(session, register(session, "probability", knowing_weights(3)), on, unseen=True)


@pytest.mark.parametrize(
    ("weights", "options"), [(random_weights("probability", width=8), {}), (knowing_weights(3), {"classes": "a,b,c"})]
)
def test_other_widths_or_classes_are_refused_even_by_force(session, weights, options):
    promoting.promote(session, register(session, "probability"), None)
    with pytest.raises(PromotionRefused, match="give it another name"):
        promoting.promote(session, register(session, "probability", weights, **options), None)


def test_rollback_steps_back_and_suspends_until_a_promotion(session):
    def state():
        [model] = promoting.list_models(session, None)["models"]
        return model["aliases"]["champion"], model["automatic_promotion"]

    versions = [register(session, "probability", knowing_weights(strength)) for strength in (1, 2, 3)]
    for version in versions:
        promoting.promote(session, version, None)
    for expected in (2, 1):
        promoting.rollback(session, "model", None)
        assert state() == (expected, False)
    with pytest.raises(UsageError, match="no earlier champion"):
        promoting.rollback(session, "model", None)
    promoting.rollback(session, "model", ModelRef("model", 3))
    promoting.promote(session, versions[2], None)
    assert state() == (3, True)


def test_noise_does_not_become_a_first_champion(session, tmp_path):
    """With few positives, a random ranking's average precision is nearly always above their share."""
    version = register(session, "danger")
    for seed in range(6):
        rows = clips(60, seed)
        rows["belief_content"] = np.random.default_rng(seed).permutation(rows["belief_content"])
        with pytest.raises(PromotionRefused):
            promoting.promote(session, version, EvaluateRequest(at(write(tmp_path / "in.parquet", rows))), unseen=True)
