"""The settings of a training run, from a file and from single keys."""

import copy
from collections.abc import Iterable, Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from pipelines.base.errors import UsageError, did_you_mean
from pipelines.base.settings import Keyword, Settings, read_config, validate


def _day(given: object) -> object:
    """Spelt in any way that `as_of` may be."""
    if not isinstance(given, str | int):
        return given
    import pyarrow as pa  # here, or `--help` would wait for torch

    from pipelines.keys.dates import days

    [day] = days(pa.array([str(given)]), "the setting").to_pylist()
    return day or given


class TrainSettings(Settings):
    """None means chosen from the size of the data, or by the head."""

    epochs: int | None = Field(None, gt=0)
    batch_size: int | None = Field(None, gt=0)
    lr: float | None = Field(None, ge=0)
    weight_decay: float = Field(0.01, ge=0)
    warmup: float = Field(0.05, ge=0, lt=1)
    max_grad_norm: float = Field(1.0, gt=0)
    patience: int = Field(8, gt=0)
    seed: int = Field(0, ge=0, lt=2**63)
    precision: Keyword[Literal["auto", "fp32", "bf16"]] = "auto"
    class_weights: Keyword[Literal["balanced"]] | dict[str, Annotated[float, Field(gt=0)]] | None = None
    val_share: float = Field(0.1, ge=0, lt=0.5)
    test_share: float = Field(0.1, ge=0, lt=0.5)
    split_by: str | None = None
    test_from: Annotated[date, BeforeValidator(_day)] | None = None
    conditioning: Keyword[Literal["standardised", "whitened", "guided"]] | None = None
    members: int | None = Field(None, ge=1, le=32)
    averaging: float = Field(0.97, ge=0, lt=1)
    memory_gb: float | None = Field(None, gt=0)


Values = Annotated[
    list[Any],
    BeforeValidator(lambda given: given if isinstance(given, list | tuple | range) else [given]),
    Field(min_length=1),
]


class TrainConfig(Settings):
    train: TrainSettings = TrainSettings()
    head: dict[str, Any] = Field(default_factory=dict)
    try_: dict[str, Values] = Field(default_factory=dict, alias="try")  # by keys such as train.lr


def train_config(file: Path | None, settings: Mapping[str, object]) -> TrainConfig:
    """The file's settings, with `settings` on top. Their keys are those of `--set`, such as train.epochs."""
    from_file = read_config(file) if file else {}
    values = _nested([*from_file.items(), *copy.deepcopy(dict(settings)).items()])
    if strays := values.keys() - {"train", "head", "try"}:
        stray = min(strays)
        near = ["train", "head", *(f"train.{key}" for key in TrainSettings.model_fields)]
        hint = f"Did you mean train.{stray}?" if stray in TrainSettings.model_fields else did_you_mean(stray, near)
        raise UsageError(f"Unknown setting {stray}: settings start with train. or head.", hint)
    return validate(TrainConfig, values)


def head_settings(settings: Mapping[str, object]) -> dict[str, Any]:
    """Where there is nothing to train, `head.` goes without saying."""
    prefixed = {key if key == "head" else f"head.{key.removeprefix('head.')}": value for key, value in settings.items()}
    return train_config(None, prefixed).head


def _nested(settings: Iterable[tuple[str, object]]) -> dict[str, Any]:
    """A later key wins, and None takes an earlier one away."""
    values: dict[str, Any] = {}
    for key, value in settings:
        *sections, last = key.split(".")
        section = values
        for name in sections:
            if not isinstance(section.get(name), dict):
                section[name] = {}
            section = section[name]
        if value is None:
            section.pop(last, None)
        else:
            section[last] = value
    return values
