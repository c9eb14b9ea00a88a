"""The verdict of a drift check."""

from typing import Literal

from pipelines.base.result import Result

Status = Literal["ok", "drifted", "accepted", "too few rows", "no reference"]


class Measure(Result):
    distance: float
    limit: float


class Drift(Result):
    status: Status
    drifted: list[str]
    measures: dict[str, Measure]
    rows_accepted: int = 0  # given when scoring

    @classmethod
    def unknown(cls, status: Status) -> "Drift":
        return cls(status=status, drifted=[], measures={})

    def in_brief(self) -> str:
        return f"{self.status} ({', '.join(self.drifted)})" if self.drifted else self.status


class BlockedByDrift(Result):
    drift: Drift
