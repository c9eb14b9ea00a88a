"""From `--try` to the settings of each trial. A plain run is one trial."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from heads.spec import HeadSpec
from pipelines.base.errors import UsageError
from pipelines.features.specs import MAX_PARAMETERS, make_spec, parameter_count
from pipelines.training.settings import TrainSettings, train_config

MAX_TRIALS = 256
# All trials learn from the same rows, held once in memory, and are compared on the same rows.
SHARED = ("val_share", "test_share", "split_by", "test_from", "members", "precision", "memory_gb")


@dataclass(frozen=True)
class Variant:
    tried: dict[str, object]
    spec: HeadSpec
    settings: TrainSettings


def variants(spec: HeadSpec, settings: TrainSettings, tried: Mapping[str, Sequence[object]]) -> list[Variant]:
    """Every combination, the last key changing fastest."""
    if (count := math.prod(map(len, tried.values()))) > MAX_TRIALS:
        raise UsageError(f"--try makes {count:,} trials; the limit is {MAX_TRIALS}.", "Try fewer values.")
    found = []
    for values in itertools.product(*tried.values()):
        own = dict(zip(tried, values, strict=True))
        config = train_config(None, {"train": settings.model_dump(exclude_unset=True), "head": spec.given(), **own})
        variant = Variant(own, make_spec(spec.kind, config.head), config.train)
        _require_comparable(variant, spec, settings)
        found.append(variant)
    if (parameters := sum(parameter_count(variant.spec) for variant in found)) > MAX_PARAMETERS:
        raise UsageError(
            f"The trials would have {parameters:,} parameters together; the limit is {MAX_PARAMETERS:,}.",
            "Try fewer values.",
        )
    return found


def _require_comparable(variant: Variant, spec: HeadSpec, settings: TrainSettings) -> None:
    def what_is_learnt(one: HeadSpec) -> object:
        return one.width, one.options.interface(), one.options.of_targets(), one.fitted

    changed = [f"train.{name}" for name in SHARED if getattr(variant.settings, name) != getattr(settings, name)]
    if what_is_learnt(variant.spec) != what_is_learnt(spec):
        ours, theirs = variant.spec.settings(), spec.settings()
        changed += [f"head.{name}" for name in ours if ours[name] != theirs[name]]
    if changed:
        raise UsageError(
            f"Trials can't differ in {' and '.join(changed)}: they share their rows, and compete on one loss.",
            "Give it with --set, and run `train` once for each value.",
        )
