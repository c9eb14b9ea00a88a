"""Rows that came together are checked together, for as long as they fail.

In a growing input the older rows would hide a bad night, and so would each good night that follows it. So the rows
that a run is first to see make a delivery, which is judged alone until it passes or the user accepts it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from heads.checksums import DamagedError, UnknownFormatError
from pipelines.base.sealed import RecordFolder
from pipelines.base.storage import Location, digest
from pipelines.data.part import Part

FORMAT_VERSION = 2
ABSENT_KEPT = 50  # deliveries that are not in this run's data, but may be in another's
State = Literal["unchecked", "drifted", "accepted"]


@dataclass(frozen=True)
class Delivery:
    name: str
    origins: frozenset[str]
    state: State


class Deliveries:
    def __init__(self, saved_scores: Location, parts: Iterable[Part], published_before: set[str]) -> None:
        self._records = RecordFolder(saved_scores / "deliveries", FORMAT_VERSION)
        self._origin_of = {part: part.origin for part in parts}
        self._present = set(self._origin_of.values())
        written = self._records.modified()
        known = list(filter(None, map(self._read, sorted(written, key=written.__getitem__))))
        for absent in [one for one in known if self._present.isdisjoint(one.origins)][:-ABSENT_KEPT]:
            self._records.delete(absent.name)
        self._here = {one.name: one for one in known if not self._present.isdisjoint(one.origins)}
        if new := self._present - published_before - {origin for one in known for origin in one.origins}:
            self._write(new, "unchecked")

    def _read(self, name: str) -> Delivery | None:
        try:
            stored = self._records.read(name)
        except (DamagedError, UnknownFormatError):  # its rows make a new delivery, and are judged again
            self._records.delete(name)
            return None
        return Delivery(name, frozenset(stored["origins"]), stored["state"]) if stored else None

    def _write(self, origins: Iterable[str], state: State) -> None:
        delivery = Delivery(f"{digest(sorted(origins))}.json", frozenset(origins), state)
        self._records.write(delivery.name, {"origins": sorted(delivery.origins), "state": state})
        self._here[delivery.name] = delivery

    def _origins(self, *states: State) -> set[str]:
        return {origin for one in self._here.values() if one.state in states for origin in one.origins}

    def parts_of(self, delivery: Delivery) -> set[Part]:
        return {part for part, origin in self._origin_of.items() if origin in delivery.origins}

    def unsettled(self) -> list[Delivery]:
        return [one for one in self._here.values() if one.state != "accepted"]

    def accepted_parts(self) -> set[Part]:
        accepted = self._origins("accepted")
        return {part for part, origin in self._origin_of.items() if origin in accepted}

    def mark(self, delivery: Delivery, state: State) -> None:
        if delivery.state != state:
            self._write(delivery.origins, state)

    def accept_all(self) -> None:
        for delivery in self.unsettled():
            self.mark(delivery, "accepted")
        if rest := self._present - self._origins("accepted"):
            self._write(rest, "accepted")

    def release(self, delivery: Delivery) -> None:
        self._records.delete(delivery.name)
        del self._here[delivery.name]

    def passed(self) -> set[str]:
        return self._present - self._origins("unchecked", "drifted")
