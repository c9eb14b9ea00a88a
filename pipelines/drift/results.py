"""The verdict of a drift check."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import Field

from pipelines.base.result import Result

RECENT = "recent_"  # before the name of a band's measure that is against recent nights
Status = Literal["ok", "drifted", "accepted", "too few rows", "no reference"]


class Measure(Result):
    distance: float
    limit: float
    words: str = ""  # what was found, beside what is usual

    @property
    def is_beyond(self) -> bool:
        return self.distance > self.limit


class Drift(Result):
    status: Status
    drifted: list[str]  # the names of the measures that are beyond their limits
    measures: dict[str, Measure]
    findings: list[str] = Field(default_factory=list)  # the same, in words
    rows_accepted: int = 0  # given when scoring

    @classmethod
    def unknown(cls, status: Status) -> Self:
        return cls(status=status, drifted=[], measures={}, findings=[])

    def with_measures(self, more: Mapping[str, Measure]) -> Self:
        """These come first."""
        beyond = {name: measure.words for name, measure in more.items() if measure.is_beyond}
        said = {self.measures[name].words for name in self.drifted if f"{RECENT}{name}" in beyond}  # the same band
        return self.updated(
            status="drifted" if beyond else self.status,
            drifted=[*beyond, *self.drifted],
            measures={**more, **self.measures},
            findings=list(dict.fromkeys([*beyond.values(), *(one for one in self.findings if one not in said)])),
        )

    def accepted(self) -> Self:
        return self.updated(status="accepted", drifted=[])

    def in_words(self) -> str:
        return "; ".join(self.findings or self.drifted)

    def in_brief(self) -> str:
        return f"{self.status}: {self.in_words()}" if self.drifted else self.status


class BlockedByDrift(Result):
    drift: Drift
