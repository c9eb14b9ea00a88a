"""The nightly YAML file, and the night that a run stands for."""

import os
from datetime import date
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, field_validator, model_validator

from pipelines.base.errors import UsageError, did_you_mean
from pipelines.base.settings import CONFIDENCE, MAX_REJECTS, Keyword, Settings, read_config, validate
from pipelines.registry.model_ref import checked_name
from pipelines.training.settings import TrainConfig

DATE_FIELD = "{date}"
OneOrMany = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class Retrain(TrainConfig):
    data: str | None = None
    val: str | None = None
    labels: str | None = None
    promote_on: str | None = None
    init: bool | str = Field(False, union_mode="left_to_right")  # true or champion, or any model
    confidence: float = Field(CONFIDENCE, ge=0.5, lt=1)
    workers: str | None = None

    @model_validator(mode="after")
    def _has_rows_to_judge_on(self) -> Self:
        if not self.promote_on and not self.train.test_from and (self.val or not self.train.test_share):
            raise ValueError("with val, or no test_share, no rows are left to judge a challenger on; give promote_on")
        return self


class ModelNight(Settings):
    name: Annotated[str, AfterValidator(checked_name)]
    version: int | None = Field(None, gt=0)
    head: Keyword[str] | None = None
    sources: OneOrMany = ()
    cache: str | None = None
    data: str | None = None
    to: str
    alerts: str | None = None
    dtype: Keyword[str] | None = None
    on_overwrite: Keyword[Literal["add", "replace"]] | None = None
    backbone: str | None = None
    timezone: str | None = None
    shape: str | tuple[str, ...] | None = None
    window: int | None = Field(None, gt=0)
    stride: int | None = Field(None, gt=0)
    fps: float | None = Field(None, gt=0)
    columns: dict[str, str] = Field(default_factory=dict)
    keep: OneOrMany = ()
    summary: bool = False
    precision: Keyword[Literal["auto", "fp32", "bf16"]] = "auto"
    max_rejects: float = Field(MAX_REJECTS, ge=0, le=1)
    on_drift: Keyword[Literal["warn", "block"]] = "warn"
    workers: str | None = None
    labels: str | None = None
    shadow: bool = False
    retrain: Retrain | None = None

    @field_validator("retrain", mode="before")
    @classmethod
    def _on_or_off(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        return {} if TypeAdapter(bool).validate_python(value) else None

    @model_validator(mode="after")
    def _has_input(self) -> Self:
        if self.sources and not self.cache:
            raise ValueError("sources need a cache to be imported into")
        if not (self.data or self.cache):
            raise ValueError("give data or cache, to say what to score")
        return self

    def paths(self) -> list[str]:
        paths = [*self.sources, self.cache, self.data, self.to, self.alerts, self.labels]
        if retrain := self.retrain:
            paths += [retrain.data, retrain.val, retrain.labels, retrain.promote_on]
        return [path for path in paths if path]


class NightlyConfig(Settings):
    workspace: str | None = None
    models: tuple[ModelNight, ...] = Field(min_length=1)

    @classmethod
    def read(cls, file: Path) -> Self:
        return validate(cls, read_config(file))

    def only(self, names: list[str]) -> Self:
        known = [model.name for model in self.models]
        if unknown := [name for name in names if name not in known]:
            raise UsageError(f"The nightly file has no model called {unknown[0]}.", did_you_mean(unknown[0], known))
        return self.model_copy(update={"models": tuple(model for model in self.models if model.name in names)})

    def paths(self) -> list[str]:
        of_models = [path for model in self.models for path in model.paths()]
        return [self.workspace, *of_models] if self.workspace else of_models


def today() -> date:
    """`submit` pins this, so that a job queued across midnight or a time zone is still tonight's."""
    return parse_date(os.environ.get("RISKHEADS_TODAY") or date.today().isoformat())


def parse_date(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError as error:
        raise UsageError(f"{text!r} is not a date.", "Write YYYY-MM-DD.") from error
