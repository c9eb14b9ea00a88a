"""From a user's words to a head's spec, and from a spec's complaints to errors that name the file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from heads.rows import ColumnError
from heads.specs import SPECS, HeadSpec
from pipelines.base.config import validate
from pipelines.base.errors import DataError, UsageError, did_you_mean

MAX_PARAMETERS = 10**9


def spec_class(head: str) -> type[HeadSpec]:
    if head not in SPECS:
        raise UsageError(f"There is no head called {head}.", did_you_mean(head, SPECS))
    return SPECS[head]


def make_spec(head: str, options: Mapping[str, Any]) -> HeadSpec:
    return validate(spec_class(head), options, prefix="head.")


def parameter_count(spec: HeadSpec) -> int:
    """Refuses a head that would exhaust memory, before any is taken."""
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in spec.build().parameters())
    if count > MAX_PARAMETERS:
        raise UsageError(
            f"This head would have {count:,} parameters; the limit is {MAX_PARAMETERS:,}.", "Check the head's sizes."
        )
    return count


@contextmanager
def blaming(source: object) -> Iterator[None]:
    try:
        yield
    except ColumnError as error:
        raise DataError(f"{source}: {error}.", "docs/data.md describes each column.") from error
