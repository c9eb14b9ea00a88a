"""From a user's words to a head's spec, and from a spec's complaints to errors that name the file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from heads.rows import ColumnError
from heads.specs import SPECS, HeadSpec
from pipelines.base.config import validate
from pipelines.base.errors import DataError, UsageError, did_you_mean


def spec_class(head: str) -> type[HeadSpec]:
    if head not in SPECS:
        raise UsageError(f"There is no head called {head}.", did_you_mean(head, SPECS))
    return SPECS[head]


def make_spec(head: str, options: Mapping[str, Any]) -> HeadSpec:
    return validate(spec_class(head), options, prefix="head.")


@contextmanager
def blaming(source: object) -> Iterator[None]:
    try:
        yield
    except ColumnError as error:
        raise DataError(f"{source}: {error}.", "docs/data.md describes each column.") from error
