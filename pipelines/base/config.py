"""Settings from YAML files and `--set`, checked before any work starts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from pipelines.base.errors import UsageError, did_you_mean

M = TypeVar("M", bound=BaseModel)
MAX_CONFIG_BYTES = 1 << 20
MAX_REJECTS = 0.01
K = TypeVar("K")
Keyword = Annotated[K, BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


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
    memory_gb: float | None = Field(None, gt=0)


class TrainConfig(Settings):
    train: TrainSettings = TrainSettings()
    head: dict[str, Any] = Field(default_factory=dict)


@dataclass(frozen=True)
class Workers:
    least: int
    most: int

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        if text is None:
            return None
        counts = re.fullmatch(r"([1-9]\d*)(?::(\d+))?", text.strip())
        if not counts or int(counts[2] or counts[1]) < int(counts[1]):
            raise UsageError(f"Workers can't be {text!r}.", "Give a count such as 2, or a range such as 1:4.")
        return cls(int(counts[1]), int(counts[2] or counts[1]))


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the schema to convert, so `no`, `3e-4`, `007` and `1:4` mean what they say."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("", "~", "null", "Null", "NULL") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            key = str(self.construct_object(key_node, deep=True))
            if key in own:
                raise yaml.MarkedYAMLError(problem=f"{key} is given twice", problem_mark=key_node.start_mark)
            own[key] = self.construct_object(value_node, deep=True)
        merged = own.pop("<<", {})
        for inherited in merged if isinstance(merged, list) else [merged]:
            own = dict(inherited) | own
        return {key: value for key, value in own.items() if value is not None}


def parse_yaml(content: bytes | str, where: object) -> Any:
    try:
        return yaml.load(content, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise UsageError(
            f"{where} is not valid YAML{place}: {' '.join(str(getattr(error, 'problem', error)).split())}.",
            "Indent with spaces, give each key once, and quote a value that starts with {, [ or *.",
        ) from error


def read_config(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise UsageError(f"There is no config file at {file}.", "Check the path.")
    if file.stat().st_size > MAX_CONFIG_BYTES:
        raise UsageError(f"{file} is over 1 MiB, too large for a config.", "Check the path.")
    values = parse_yaml(file.read_bytes(), file) or {}
    if not isinstance(values, dict):
        raise UsageError(f"{file} must hold keys and values.", "See docs/configuration.md.")
    return values


def split_pairs(pairs: Sequence[str], option: str) -> dict[str, str]:
    if bad := [pair for pair in pairs if "=" not in pair]:
        raise UsageError(f"{option} {bad[0]} has no '='.", f"Write {option} name=value.")
    return {key.strip(): value.strip() for key, _, value in (pair.partition("=") for pair in pairs)}


def train_config(file: Path | None, overrides: Sequence[str]) -> TrainConfig:
    """The file's settings with `--set section.key=value` on top."""
    values: dict[str, Any] = {}
    settings = list(read_config(file).items()) if file else []
    settings += [(key, parse_yaml(text, f"--set {key}")) for key, text in split_pairs(overrides, "--set").items()]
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
    if strays := values.keys() - TrainConfig.model_fields.keys():
        stray = min(strays)
        near = [*TrainConfig.model_fields, *(f"train.{key}" for key in TrainSettings.model_fields)]
        hint = f"Did you mean train.{stray}?" if stray in TrainSettings.model_fields else did_you_mean(stray, near)
        raise UsageError(f"Unknown setting {stray}: settings start with train. or head.", hint)
    return validate(TrainConfig, values)


def validate(model: type[M], values: Mapping[str, Any], prefix: str = "") -> M:
    """Build `model`, or say which setting is wrong."""
    try:
        return model.model_validate(values)
    except ValidationError as errors:
        # A misspelt key also makes the right one missing; the misspelling is the cause.
        error = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")
    path = [str(step) for step in error["loc"]]
    key = (prefix + ".".join(path)).rstrip(".")
    if error["type"] == "extra_forbidden":
        for step in path[:-1]:
            model = _nested(model, step) or model
        section = key.removesuffix(path[-1])
        raise UsageError(f"Unknown setting {key}.", did_you_mean(key, [section + name for name in model.model_fields]))
    given = f" (it is {error['input']!r})" if isinstance(error["input"], str) else ""
    message = error["msg"].removeprefix("Value error, ")
    raise UsageError(f"Setting {key}: {message}{given}.", "See docs/configuration.md.")


def _nested(model: type[BaseModel], name: str) -> Any:
    annotation = model.model_fields[name].annotation if name in model.model_fields else None
    kinds = (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)
