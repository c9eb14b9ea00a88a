"""Fitting the linear baseline: logistic regression on standardised features, with its penalty chosen on validation."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from torch import Tensor

from heads.rows import Array
from heads.rows.targets import Targets
from heads.spec import HeadSpec
from heads.spec.ensemble import FOLD
from pipelines.quality.baselines import badness, figures_of_chances
from pipelines.training import split

# scikit-learn's C, from the strongest penalty. The search stops after PATIENCE of them in a row gain nothing.
INVERSE_PENALTIES, PATIENCE, LEAST_GAIN = [10 ** (halves / 2) for halves in range(-8, 7)], 2, 1e-4
# Fewer validation videos or customers choose a penalty by luck, so folds of the training rows choose it.
ENOUGH_GROUPS, FOLDS = 100, 3
ABSENT_CLASS_LOGIT = -20.0


@dataclass(frozen=True)
class Examples:
    features: Tensor  # standardised
    targets: Targets
    groups: Array

    def take(self, rows: Array) -> "Examples":
        return Examples(self.features[rows], self.targets.take(rows), self.groups[rows])


@dataclass(frozen=True)
class LinearFit:
    weight: Tensor  # [classes, D], for standardised features
    bias: Tensor
    val_logits: Tensor
    inverse_penalty: float


class _Coefficients(NamedTuple):
    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class _Fold:
    train: Examples
    val_rows: Array


def fit_linear(spec: HeadSpec, train: Examples, val: Examples) -> LinearFit | None:
    """Where rows have folds, it is the mean of a model for each, as our own is. None, with too few classes to fit."""
    with threadpool_limits(1):  # NumPy's and SciPy's pools get in each other's way, and take six times as long
        if FOLD in train.targets.arrays:
            return _search(spec, _folds(train, train.targets[FOLD]), train, INVERSE_PENALTIES)
        penalties = INVERSE_PENALTIES
        if len(np.unique(val.groups)) < ENOUGH_GROUPS:
            chosen = _search(spec, _folds(train, split.folds(train.groups, FOLDS)), train, penalties)
            penalties = [chosen.inverse_penalty] if chosen else penalties
        return _search(spec, [_Fold(train, np.arange(len(val.groups)))], val, penalties)


def _folds(examples: Examples, fold_of: Array) -> list[_Fold]:
    return [
        _Fold(examples.take(np.flatnonzero(fold_of != fold)), np.flatnonzero(fold_of == fold))
        for fold in np.unique(fold_of)
    ]


def _search(spec: HeadSpec, folds: list[_Fold], val: Examples, inverse_penalties: list[float]) -> LinearFit | None:
    best, lowest, since_best = None, np.inf, 0
    paths = [_path(spec, fold.train, inverse_penalties) for fold in folds]
    for inverse_penalty, *models in zip(inverse_penalties, *paths, strict=False):
        logits = torch.empty(len(val.features), len(spec.labels.class_names()), dtype=torch.float32)
        for fold, model in zip(folds, models, strict=True):
            logits[fold.val_rows] = val.features[fold.val_rows] @ model.weight.T + model.bias
        found = badness(figures_of_chances(spec, logits.softmax(1).numpy(), val.targets))
        since_best += 1
        if best is None or (found is not None and found < lowest - LEAST_GAIN):
            weight = torch.stack([model.weight for model in models]).mean(0)
            bias = torch.stack([model.bias for model in models]).mean(0)
            best = LinearFit(weight, bias, logits, inverse_penalty)
            lowest, since_best = np.inf if found is None else found, 0
        if since_best == PATIENCE:
            break
    return best


def _path(spec: HeadSpec, examples: Examples, inverse_penalties: list[float]) -> Iterator[_Coefficients]:
    """Each fit starts from the one before."""
    classes, count = spec.labels.class_of(examples.targets), len(spec.labels.class_names())
    if len(np.unique(classes)) < 2:
        return
    model = LogisticRegression(warm_start=True, max_iter=100)
    for inverse_penalty in inverse_penalties:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.set_params(C=inverse_penalty).fit(examples.features.numpy(), classes)
        weight = np.zeros((count, examples.features.shape[1]), np.float32)
        bias = np.full(count, ABSENT_CLASS_LOGIT, np.float32)
        bias[model.classes_] = 0
        with_a_row = model.classes_[-len(model.coef_) :]  # of two classes, only the second has one
        weight[with_a_row], bias[with_a_row] = model.coef_, model.intercept_
        yield _Coefficients(torch.from_numpy(weight), torch.from_numpy(bias))
