"""Fitting the linear baseline: logistic regression on standardised features, with its penalty chosen on validation."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from heads.rows import Array
from heads.rows.targets import Targets
from heads.spec import HeadSpec
from heads.spec.ensemble import FOLD
from pipelines.quality.baselines import badness, figures_of_chances

# scikit-learn's C, from the strongest penalty. The search stops after PATIENCE of them in a row gain nothing.
INVERSE_PENALTIES, PATIENCE, LEAST_GAIN = 10 ** np.arange(-4, 3.1, 0.5), 2, 1e-4
ABSENT_CLASS_LOGIT = -20.0


@dataclass(frozen=True)
class Examples:
    features: Tensor  # standardised
    targets: Targets

    def take(self, rows: Array) -> "Examples":
        return Examples(self.features[rows], self.targets.take(rows))


@dataclass(frozen=True)
class LinearFit:
    weight: Tensor  # [classes, D], for standardised features
    bias: Tensor
    val_logits: Tensor


def fit_linear(spec: HeadSpec, train: Examples, val: Examples) -> LinearFit | None:
    """Where rows have folds, it is the mean of a model for each, as our own is. None, with too few classes to fit."""
    if FOLD in train.targets.arrays:
        folds = train.targets[FOLD]
        held_out = [np.flatnonzero(folds == fold) for fold in np.unique(folds)]
        trained_on = (train.take(np.flatnonzero(folds != fold)) for fold in np.unique(folds))
        paths = [_path(spec, examples) for examples in trained_on]
    else:
        held_out, paths = [np.arange(len(val.features))], [_path(spec, train)]
    best, lowest, since_best = None, np.inf, 0
    for models in zip(*paths, strict=False):
        logits = torch.empty(len(val.features), len(spec.labels.class_names()), dtype=torch.float32)
        for rows, (weight, bias) in zip(held_out, models, strict=True):
            logits[rows] = val.features[rows] @ weight.T + bias
        found = badness(figures_of_chances(spec, logits.softmax(1).numpy(), val.targets))
        since_best += 1
        if best is None or (found is not None and found < lowest - LEAST_GAIN):
            weights, biases = zip(*models, strict=True)
            best = LinearFit(torch.stack(weights).mean(0), torch.stack(biases).mean(0), logits)
            lowest, since_best = np.inf if found is None else found, 0
        if since_best == PATIENCE:
            break
    return best


def _path(spec: HeadSpec, examples: Examples) -> Iterator[tuple[Tensor, Tensor]]:
    """The weight and the bias for each penalty. Each fit starts from the one before."""
    classes, count = spec.labels.class_of(examples.targets), len(spec.labels.class_names())
    if len(np.unique(classes)) < 2:
        return
    model = LogisticRegression(warm_start=True, max_iter=60)
    for inverse_penalty in INVERSE_PENALTIES:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.set_params(C=inverse_penalty).fit(examples.features.numpy(), classes)
        weight = np.zeros((count, examples.features.shape[1]), np.float32)
        bias = np.full(count, ABSENT_CLASS_LOGIT, np.float32)
        bias[model.classes_] = 0
        with_a_row = model.classes_[-len(model.coef_) :]  # of two classes, only the second has one
        weight[with_a_row], bias[with_a_row] = model.coef_, model.intercept_
        yield torch.from_numpy(weight), torch.from_numpy(bias)
