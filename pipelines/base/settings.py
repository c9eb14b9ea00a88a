"""Settings from YAML files and `--set`, checked before any work starts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from pipelines.base.errors import UsageError, did_you_mean

M = TypeVar("M", bound=BaseModel)
MAX_CONFIG_BYTES = 1 << 20
MAX_REJECTS = 0.01
CONFIDENCE = 0.95
SEE_THE_DOCS = "See docs/configuration.md."
K = TypeVar("K")
Keyword = Annotated[K, BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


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
        raise UsageError(f"{file} must hold keys and values.", SEE_THE_DOCS)
    return values


def split_pairs(pairs: Sequence[str], option: str) -> dict[str, str]:
    if bad := [pair for pair in pairs if "=" not in pair]:
        raise UsageError(f"{option} {bad[0]} has no '='.", f"Write {option} name=value.")
    return {key.strip(): value.strip() for key, _, value in (pair.partition("=") for pair in pairs)}


def validate(model: type[M], values: Mapping[str, object]) -> M:
    """Build `model`, or say which setting is wrong."""
    try:
        return model.model_validate(values)
    except ValidationError as failure:
        errors = failure.errors()
    # A misspelt key also makes the right one missing; the misspelling is the cause.
    unknown = [error for error in errors if error["type"] == "extra_forbidden"]
    raise _unknown_setting(model, unknown[0]) if unknown else invalid_setting(errors[0])


def invalid_setting(error: ErrorDetails, prefix: str = "") -> UsageError:
    key = (prefix + ".".join(map(str, error["loc"]))).rstrip(".")
    given = f" (it is {error['input']!r})" if isinstance(error["input"], str) else ""
    message = error["msg"].removeprefix("Value error, ")
    return UsageError(f"Setting {key}: {message}{given}.", SEE_THE_DOCS)


def _unknown_setting(model: type[BaseModel], error: ErrorDetails) -> UsageError:
    *sections, name = map(str, error["loc"])
    for section in sections:
        model = _nested(model, section) or model
    key = ".".join([*sections, name])
    known = [".".join([*sections, field]) for field in field_names(model)]
    return UsageError(f"Unknown setting {key}.", did_you_mean(key, known))


def field_names(model: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]


def _nested(model: type[BaseModel], name: str) -> Any:
    annotation = model.model_fields[name].annotation if name in model.model_fields else None
    kinds = (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def parse_settings(pairs: Sequence[str]) -> dict[str, object]:
    """From the values of `--set`."""
    return {key: parse_yaml(text, f"--set {key}") for key, text in split_pairs(pairs, "--set").items()}


def parse_tried(pairs: Sequence[str]) -> dict[str, object]:
    """From the values of `--try`, each KEY=A,B,C."""
    by_key = split_pairs(pairs, "--try")
    if len(by_key) < len(pairs):
        raise UsageError(
            "--try names a key twice.", "Give all of a key's values at once, as in --try train.lr=1e-3,1e-4."
        )
    return {key: parse_yaml(f"[{text}]", f"--try {key}") for key, text in by_key.items()}
