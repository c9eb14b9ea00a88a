"""From the ranks' result to the model that ships: members merged, conditioning folded in, and bands fitted."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heads.model import Model
from heads.rows import Array
from heads.rows.targets import Targets
from heads.spec import HeadSpec
from heads.spec.ensemble import Ensemble
from pipelines.drift import reference as drift
from pipelines.drift.feature_stats import reference_stats
from pipelines.quality import baselines
from pipelines.quality.bands import band_quality
from pipelines.quality.linear import LinearModel
from pipelines.quality.scaling import Scaling, Weights
from pipelines.registry.bundle import Bundle
from pipelines.registry.model_history import Reference, TrainingRecord
from pipelines.training.checkpoint import BEST, VAL, Checkpoint
from pipelines.training.job import Trial
from pipelines.training.learner import new_module
from pipelines.training.ranks import ROW
from pipelines.training.recipe import Recipe

LINEAR_SHARES = np.linspace(0, 1, 11).tolist()


@dataclass(frozen=True)
class _Network:
    weights: Weights  # for standardised features
    val_logits: dict[str, Tensor]
    linear_share: float = 0.0


def assemble(recipe: Recipe, result: Checkpoint, backbone: str | None) -> Bundle:
    job = recipe.job
    trial, state = job.trials[result.state.winner], result.state.trials[result.state.winner]
    if not state.best:
        raise ValueError("the winning trial has no best check")
    network = _network(recipe, trial, state.best.conditioning, result)
    spec, weights, centre = trial.spec, network.weights, None
    if job.scaling:
        weights = job.scaling.folded_into(weights, spec.task.input_layers)
        centre = job.scaling.centre(for_bf16=spec.task.allows_bf16)
    record = TrainingRecord(
        conditioning=state.best.conditioning,
        members=job.members,
        linear_share=network.linear_share,
        best_step=state.best.step,
    )
    if logits := network.val_logits:
        class_counts = np.bincount(np.r_[job.train.classes, job.val.classes], minlength=len(spec.labels.class_names()))
        spec = spec.updated(**spec.bands.fit(logits, job.val.targets, class_counts / class_counts.sum()))
        record = _with_quality(record, spec, recipe, logits)
    model = Model(spec, {name: values.contiguous() for name, values in weights.items()}, backbone, centre)
    scaling = Scaling.fit(recipe.train_sample.typical)
    reference = _reference(model, recipe, logits, scaling)
    return Bundle(model, reference, state.history, record, _linear_model(recipe), scaling)


def _network(recipe: Recipe, trial: Trial, conditioning: str, result: Checkpoint) -> _Network:
    job, weights = recipe.job, result.sections[BEST]
    logits = {name: values.float() for name, values in result.sections.get(VAL, {}).items() if name != ROW}
    members = None
    if job.members > 1:
        with torch.random.fork_rng(devices=[]):
            members = new_module(job, trial).float()
    if isinstance(members, Ensemble):
        members.load_state_dict(weights)
        weights = members.merged()
    if mixing := job.mixings.get(conditioning):
        weights = mixing.folded_into(weights, trial.spec.task.input_layers)
    linear = recipe.linear
    if not (isinstance(members, Ensemble) and members.has_room_for_linear and linear):
        return _Network(weights, logits)
    if len(linear.val_logits) < len(job.val):  # it has seen only a sample
        return _Network(weights, logits)
    # Where the truth is nearly linear, a network that stops early only comes close to the linear model.
    mixes = {share: members.mixed_logits(logits, linear.val_logits, share) for share in LINEAR_SHARES}
    share = min(mixes, key=lambda share: _loss(trial, mixes[share], job.val.targets, job.val.classes))
    if not share:
        return _Network(weights, logits)
    return _Network(members.mixed_weights(weights, linear.weight, linear.bias, share), mixes[share], round(share, 1))


def _loss(trial: Trial, logits: dict[str, Tensor], targets: Targets, classes: Array) -> float:
    task = trial.spec.task
    losses = task.loss_sums(logits, {name: torch.from_numpy(values) for name, values in targets.as_batch().items()})
    return float(trial.class_weights[classes] @ losses.double().numpy() @ task.loss_weights)


def _with_quality(record: TrainingRecord, spec: HeadSpec, recipe: Recipe, logits: dict[str, Tensor]) -> TrainingRecord:
    val, has_probabilities = recipe.job.val, bool(spec.bands.probability_columns())
    scores = pa.table(
        spec.bands.output_columns(logits, pa.table({})) if has_probabilities else spec.bands.score_and_band(logits)
    )
    rows = recipe.val_sample.rows if recipe.val_sample else np.arange(len(val))
    linear_logits = recipe.linear.val_logits.numpy() if recipe.linear else None
    compared = baselines.compare(spec, scores.take(rows), linear_logits, val.targets.take(rows), val.groups[rows])
    return record.updated(bands=band_quality(spec, scores, val.targets), baselines=compared)


def _reference(model: Model, recipe: Recipe, val_logits: dict[str, Tensor], scaling: Scaling) -> Reference:
    job, sample = recipe.job, recipe.train_sample
    groups = job.train.groups[sample.rows]
    reference = drift.describe(reference_stats(sample.typical, groups, scaling), groups)
    if job.members > 1:  # one member's scores are spread otherwise than their mean's
        features = sample.typical if model.centre is None else sample.typical - model.centre
        logits = model.spec.task.logits(model.centred_head(), features, {})
        return reference | drift.describe(pa.table(model.spec.bands.score_and_band(logits)), groups)
    if val_logits:
        return reference | drift.describe(pa.table(model.spec.bands.score_and_band(val_logits)), job.val.groups)
    return reference


def _linear_model(recipe: Recipe) -> LinearModel | None:
    linear, scaling = recipe.linear, recipe.scaling
    return LinearModel(scaling.mean, linear.weight * scaling.scale, linear.bias) if linear else None
