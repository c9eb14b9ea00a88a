"""What passes between a call and its child process. A request gets any number of `Yielded`, then one other reply."""

from dataclasses import dataclass
from typing import Any

from pipelines.base.errors import RiskheadsError


@dataclass(frozen=True)
class Request:
    function: str  # as "module:name", so that the caller need not import it
    arguments: tuple[object, ...]


@dataclass(frozen=True)
class Yielded:
    value: Any


@dataclass(frozen=True)
class Returned:
    value: Any


@dataclass(frozen=True)
class Failed:
    error: RiskheadsError
    is_expected: bool


Reply = Yielded | Returned | Failed
