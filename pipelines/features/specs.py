"""From a user's words to a head's spec, and from a spec's complaints to errors that name the file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from pydantic import ValidationError

from heads.catalog import HEADS
from heads.rows import ColumnError
from heads.spec import Head, HeadSpec
from pipelines.base.errors import DataError, UsageError, did_you_mean
from pipelines.base.settings import SEE_THE_DOCS, invalid_setting

MAX_PARAMETERS = 10**9


def head_called(name: str) -> Head:
    if name not in HEADS:
        raise UsageError(f"There is no head called {name}.", did_you_mean(name, HEADS))
    return HEADS[name]


def make_spec(kind: str, settings: Mapping[str, object]) -> HeadSpec:
    head = head_called(kind)
    known = [f"head.{name}" for name in head.setting_names()]
    for key in (f"head.{name}" for name in settings):
        if key not in known:
            raise UsageError(f"Unknown setting {key}.", did_you_mean(key, known))
    try:
        spec = head.spec(settings)
    except ValidationError as errors:
        raise invalid_setting(errors.errors()[0], prefix="head.") from None
    except ValueError as error:
        raise UsageError(f"Setting head: {error}.", SEE_THE_DOCS) from None
    if not set(spec.fitted.trained_with) <= set(head.columns.masks):
        masks = ", ".join(head.columns.masks) or "nothing"
        raise UsageError(f"Setting head.trained_with: it can name only {masks}.", SEE_THE_DOCS)
    return spec


def parameter_count(spec: HeadSpec) -> int:
    """Refuses a head that would exhaust memory, before any is taken."""
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in spec.task.build().parameters())
    if count > MAX_PARAMETERS:
        raise UsageError(
            f"This head would have {count:,} parameters; the limit is {MAX_PARAMETERS:,}.", "Check the head's sizes."
        )
    return count


@contextmanager
def column_errors(source: object) -> Iterator[None]:
    try:
        yield
    except ColumnError as error:
        raise DataError(f"{source}: {error}.", "docs/data.md describes each column.") from error
