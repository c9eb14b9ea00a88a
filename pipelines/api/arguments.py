"""The types of the API's arguments, which `api_function` checks, and what the drivers want in their place."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from pydantic import Field, PlainValidator

from pipelines.base.settings import MAX_REJECTS
from pipelines.storage.location import Location

if TYPE_CHECKING:
    from pipelines.features.read_options import ReadOptions


def _path_as_text(value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(
            f"expected a path or URI, not a {type(value).__name__}; "
            "rows in memory go to CacheWriter, or to load().predict"
        )
    return os.fsdecode(value)


def _as_list(value: object) -> list[object]:
    is_many = (
        isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) and getattr(value, "ndim", 1) == 1
    )
    return list(value) if is_many else [value]  # type: ignore[call-overload]


class Range(NamedTuple):
    least: float
    most: float | None = None

    def field(self) -> object:
        return Field(ge=self.least, le=self.most)


# The command line checks these too, so that `submit` sends no job that must fail.
SHARE, TOP_K, FALSE_ALARM_RATE, CONFIDENCE = Range(0, 1), Range(1), Range(1e-6, 0.999), Range(0.5, 0.999)
FRAMES = Range(1)
Frames = Annotated[int, FRAMES.field()]
Share = Annotated[float, SHARE.field()]
TopK = Annotated[int, TOP_K.field()]
FalseAlarmRate = Annotated[float, FALSE_ALARM_RATE.field()]
Confidence = Annotated[float, CONFIDENCE.field()]
Place = Annotated[str | os.PathLike[str], PlainValidator(_path_as_text)]
Places = Annotated[Place | Iterable[Place], PlainValidator(lambda value: list(map(_path_as_text, _as_list(value))))]
Names = str | Iterable[str]
Settings = Mapping[str, object]
ColumnNames = Mapping[str, str]  # ours to theirs
Shape = str | Sequence[int] | list[int]  # the last has an array converted
WorkerCount = int | str
Precision = Literal["auto", "fp32", "bf16"]


def as_list(one_or_many: object) -> list[str]:
    return [str(value) for value in _as_list(one_or_many)]


def location(place: Place | None) -> Location | None:
    return None if place is None else Location.of(place)


def read_options(
    column: ColumnNames | None,
    shape: Shape | None,
    backbone: str | None,
    timezone: str | None,
    max_rejects: float = MAX_REJECTS,
) -> "ReadOptions":
    from pipelines.features.read_options import ReadOptions

    return ReadOptions.parse(dict(column or {}), shape, backbone, max_rejects, timezone)
