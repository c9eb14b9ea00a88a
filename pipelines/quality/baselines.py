"""Whether a model beats a linear one and a constant."""

import numpy as np
import pyarrow as pa
import torch

from heads.metrics.bootstrap import Resamples
from heads.metrics.ranking import Ranking
from heads.rows import Array
from heads.rows.targets import Targets
from heads.spec import HeadSpec
from pipelines.quality.results import Baselines, Figures

SMALLEST_CHANCE = float(np.finfo(np.float32).eps)


def ranking_figures(scores: Array, positive: Array) -> Figures:
    from sklearn.metrics import average_precision_score, roc_auc_score

    if positive.all() or not positive.any():
        return Figures(auroc=None, average_precision=None, log_loss=None)
    auroc, average_precision = roc_auc_score(positive, scores), average_precision_score(positive, scores)
    return Figures(auroc=auroc, average_precision=average_precision, log_loss=None)


def figures_of_chances(spec: HeadSpec, chances: Array, targets: Targets) -> Figures:
    """From every class's probability. Log loss is given only where the head's own can stand beside it."""
    positive_index = list(spec.labels.class_names()).index(spec.labels.positive_class())
    figures = ranking_figures(chances[:, positive_index], spec.labels.is_positive(targets))
    if not spec.bands.probability_columns():
        return figures
    of_the_truth = chances[np.arange(len(chances)), spec.labels.class_of(targets)]
    return figures.updated(log_loss=float(-np.log(of_the_truth.clip(min=SMALLEST_CHANCE), dtype=np.float64).mean()))


def badness(figures: Figures) -> float | None:
    """What settles a comparison: log loss if there is one, else AUROC. Lower is better."""
    if figures.log_loss is not None:
        return figures.log_loss
    return None if figures.auroc is None else -figures.auroc


def compare(
    spec: HeadSpec, scores: pa.Table, linear_logits: Array | None, targets: Targets, groups: Array
) -> Baselines:
    score, positive = scores[spec.bands.score_column].to_numpy(), spec.labels.is_positive(targets)
    if names := spec.bands.probability_columns():
        ours = figures_of_chances(spec, np.stack([scores[name].to_numpy() for name in names], axis=1), targets)
    else:
        ours = ranking_figures(score, positive)
    counts = np.bincount(spec.labels.class_of(targets), minlength=len(spec.labels.class_names()))
    constant = figures_of_chances(spec, np.broadcast_to(counts / len(score), (len(score), len(counts))), targets)
    linear = None
    if linear_logits is not None:
        linear = figures_of_chances(spec, torch.tensor(linear_logits).softmax(1).numpy(), targets)
    beats_linear = _beats(ours, linear) if linear else None
    beats_constant = bool(_beats(ours, constant)) and _ranks_above_chance(score, positive, groups)
    positions, verdict = spec.labels.positions(targets), _in_words(ours, beats_linear, beats_constant)
    position = None if positions is None else ranking_figures(positions, positive)
    beats_position = _beats(ours, position) if position else None
    if beats_position is False:
        verdict += " Position in the video alone ranks these rows as well or better."
    return Baselines(
        rows=len(score),
        model=ours,
        linear=linear,
        position=position,
        constant=constant,
        beats_linear=beats_linear,
        beats_position=beats_position,
        beats_constant=beats_constant,
        verdict=verdict,
    )


def _beats(ours: Figures, theirs: Figures) -> bool | None:
    our_badness, their_badness = badness(ours), badness(theirs)
    return None if our_badness is None or their_badness is None else our_badness < their_badness - 1e-6


def _ranks_above_chance(scores: Array, positive: Array, groups: Array) -> bool:
    """Clearly, since the best of many checks beats a constant even on noise."""
    auroc = Ranking(scores, positive, Resamples(groups)).auroc("AUROC")
    return not auroc.undefined and bool(np.nanquantile(auroc.draws, 0.025) > 0.5)


def _in_words(ours: Figures, beats_linear: bool | None, beats_constant: bool) -> str:
    measure = "AUROC" if ours.log_loss is None else "log loss"
    if ours.auroc is None:
        return "These rows lack either positives or negatives, so they can't show whether the model beats a baseline."
    if not beats_constant:
        nor_linear = ", nor a linear model" if beats_linear is False else ""
        return f"The model does not clearly beat a constant{nor_linear}."
    if beats_linear is None:
        return "The model beats a constant."
    if beats_linear:
        return f"The model beats a constant, and a linear model on the same features in {measure}."
    return f"The model beats a constant, but not a linear model on the same features in {measure}."
