"""From the planned rows to the job that the ranks run: the defaults chosen, and the conditioning fitted."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from heads.spec import HeadSpec
from pipelines.base.errors import UsageError
from pipelines.quality.scaling import Scaling
from pipelines.training import sample
from pipelines.training.baseline import Examples, LinearFit, fit_linear
from pipelines.training.checkpoint import RunFolder
from pipelines.training.conditioning import Mixing
from pipelines.training.feed import Split
from pipelines.training.index import class_weights
from pipelines.training.job import TrainJob, Trial
from pipelines.training.plan import TrainPlan
from pipelines.training.request import TrainInputs, TrainRequest
from pipelines.training.sample import Sample
from pipelines.training.trials import Variant

STEPS_PER_EPOCH, LEAST_BATCH, MOST_BATCH = 64, 16, 1024
STEPS_PER_RUN, LEAST_EPOCHS, MOST_EPOCHS = 20_000, 5, 40
STANDARDISED, WHITENED, GUIDED = "standardised", "whitened", "guided"
AS_GIVEN = "none"  # for a head that doesn't say where its features go in


@dataclass(frozen=True)
class Recipe:
    """The job, and what the driver needs again when it is done."""

    job: TrainJob
    scaling: Scaling
    train_sample: Sample
    val_sample: Sample | None
    linear: LinearFit | None


def make_recipe(request: TrainRequest, inputs: TrainInputs, plan: TrainPlan, folder: RunFolder) -> Recipe:
    spec, layers = inputs.spec.updated(**plan.limits), inputs.spec.task.input_layers
    train_sample = sample.draw(spec, plan.train)
    scaling = Scaling.fit(train_sample.typical)
    if request.start:  # whose weights on a constant channel must not be lost
        scaling = scaling.invertible()
    examples = _examples(train_sample, plan.train, scaling)
    val_sample = linear = None
    if plan.val is plan.train:
        val_sample, linear = train_sample, fit_linear(spec, examples, examples)
    elif len(plan.val):
        val_sample = sample.draw(spec, plan.val)
        linear = fit_linear(spec, examples, _examples(val_sample, plan.val, scaling))

    trials = [_trial(variant, plan, _conditionings(variant, request, plan, linear)) for variant in inputs.variants]
    wanted, mixings = {name for trial in trials for name in trial.conditionings}, {}
    if WHITENED in wanted:
        mixings[WHITENED] = Mixing.whitening(scaling.apply(train_sample.typical))
    if GUIDED in wanted and linear:
        mixings[GUIDED] = Mixing.guiding(examples.features, _direction(spec, linear))
    job = TrainJob(
        spec=spec,
        settings=request.settings,
        trials=trials,
        train=plan.train,
        val=plan.val,
        folder=folder,
        members=plan.members,
        scaling=scaling if layers else None,
        mixings=mixings,
        first_weights=scaling.taken_out_of(request.start.bundle.model.weights, layers) if request.start else None,
    )
    return Recipe(job, scaling, train_sample, val_sample, linear)


def _examples(drawn: Sample, split: Split, scaling: Scaling) -> Examples:
    return Examples(scaling.apply(drawn.mean), split.targets.take(drawn.rows), split.groups[drawn.rows])


def _direction(spec: HeadSpec, linear: LinearFit) -> Tensor:
    positive = list(spec.labels.class_names()).index(spec.labels.positive_class())
    return linear.weight[positive] - linear.weight.mean(0)


def _conditionings(
    variant: Variant, request: TrainRequest, plan: TrainPlan, linear: LinearFit | None
) -> tuple[str, ...]:
    task, asked = variant.spec.task, variant.settings.conditioning
    if not task.input_layers:
        possible = []
    elif request.start:
        possible = [STANDARDISED]
    else:
        possible = [STANDARDISED, WHITENED, GUIDED] if linear else [STANDARDISED, WHITENED]
    if asked and asked not in possible:
        raise UsageError(
            f"train.conditioning can't be {asked} here.",
            "With --init it is standardised; guided needs validation rows, and two classes among the training rows.",
        )
    if asked:
        return (asked,)
    usual = tuple(name for name in task.conditionings if name in possible)
    return (usual if len(plan.val) else usual[:1]) or (AS_GIVEN,)


def _trial(variant: Variant, plan: TrainPlan, conditionings: tuple[str, ...]) -> Trial:
    settings, rows = variant.settings, len(plan.train)
    power_of_two = 2 ** round(math.log2(rows / STEPS_PER_EPOCH))
    batch_size = settings.batch_size or int(np.clip(power_of_two, LEAST_BATCH, MOST_BATCH))
    epochs = settings.epochs or int(np.clip(STEPS_PER_RUN * batch_size // rows, LEAST_EPOCHS, MOST_EPOCHS))
    return Trial(
        tried=variant.tried,
        spec=variant.spec.updated(**plan.limits),
        settings=settings,
        epochs=epochs,
        batch_size=batch_size,
        class_weights=class_weights(variant.spec, settings, plan.train.classes),
        conditionings=conditionings,
    )
