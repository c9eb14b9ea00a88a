"""Rows that came together are checked together, for as long as they fail.

In a growing input the older rows would hide a bad night, and so would each good night that follows it. So the rows
that a run is first to see make a delivery, which is judged alone until it passes or the user accepts it. Rows are
known by their origin, which stays the same when their file is touched, moved or rewritten.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from heads.checksums import DamagedError, UnknownFormatError
from pipelines.base.digest import digest
from pipelines.storage.location import Location
from pipelines.storage.records import RecordFolder
from pipelines.storage.shard import Shard
from pipelines.storage.threads import in_threads

FORMAT_VERSION = 2
State = Literal["unchecked", "drifted", "accepted", "passed"]
# Of the records that have none of this run's rows, but may have another's: so many of each state and use.
ABSENT_KEPT = 20


@dataclass(frozen=True)
class Delivery:
    name: str
    origins: frozenset[str]
    state: State
    use: str


class Deliveries:
    def __init__(self, folder: Location, origin_of: Mapping[Shard, str], use: str) -> None:
        self._records = RecordFolder(folder, FORMAT_VERSION)
        self._use = use
        self._shards: dict[str, list[Shard]] = defaultdict(list)
        for shard, origin in origin_of.items():
            self._shards[origin].append(shard)
        written = self._records.modified()
        oldest_first = sorted(written, key=lambda name: written[name])
        known = [delivery for delivery in in_threads(self._read, oldest_first) if delivery]
        self._here = {one.name: one for one in known if not one.origins.isdisjoint(self._shards)}
        self._prune([one for one in known if one.name not in self._here])
        new = self._shards.keys() - _origins_of(self._here.values())
        if new:
            self._write(new, "unchecked")

    def _prune(self, absent: list[Delivery]) -> None:
        alike: dict[tuple[str, str], list[Delivery]] = defaultdict(list)
        for delivery in absent:
            alike[delivery.state, delivery.use].append(delivery)
        for oldest_first in alike.values():
            for delivery in oldest_first[:-ABSENT_KEPT]:
                self._records.delete(delivery.name)

    def _read(self, name: str) -> Delivery | None:
        try:
            stored = self._records.read(name)
        except (DamagedError, UnknownFormatError):  # its rows make a new delivery, and are judged again
            self._records.delete(name)
            return None
        return Delivery(name, frozenset(stored["origins"]), stored["state"], stored["use"]) if stored else None

    def _write(self, origins: Iterable[str], state: State, instead_of: Iterable[Delivery] = ()) -> None:
        ordered = sorted(origins)
        name = f"{state}-{digest(ordered)}.json"
        if ordered:
            self._records.write(name, {"origins": ordered, "state": state, "use": self._use})
            self._here[name] = Delivery(name, frozenset(ordered), state, self._use)
        for earlier in instead_of:
            if earlier.name != name:
                self._records.delete(earlier.name)
                del self._here[earlier.name]

    def _in_state(self, *states: State) -> list[Delivery]:
        return [one for one in self._here.values() if one.state in states]

    def _origins(self, *states: State) -> set[str]:
        return _origins_of(self._in_state(*states))

    def _shards_from(self, origins: Iterable[str]) -> set[Shard]:
        return {shard for origin in origins for shard in self._shards.get(origin, ())}

    def shards_of(self, delivery: Delivery) -> set[Shard]:
        return self._shards_from(delivery.origins)

    def unsettled(self) -> list[Delivery]:
        return self._in_state("unchecked", "drifted")

    def accepted_shards(self) -> set[Shard]:
        return self._shards_from(self._origins("accepted"))

    def mark(self, delivery: Delivery, state: State) -> None:
        if delivery.state != state:
            self._write(delivery.origins, state, instead_of=[delivery])

    def accept_all(self) -> None:
        self._write(self._shards.keys() - self._origins("accepted"), "accepted")
        self.release(self.unsettled())

    def release(self, deliveries: Iterable[Delivery]) -> None:
        """Their rows that this run doesn't have are still to be judged."""
        for delivery in deliveries:
            self._write(delivery.origins - self._shards.keys(), delivery.state, instead_of=[delivery])

    def record_passed(self, passing: list[Delivery]) -> None:
        """One record takes in the earlier ones, so that a year of nights leaves a few."""
        failing = _origins_of(one for one in self.unsettled() if one not in passing)
        passed = self._shards.keys() - failing - self._origins("accepted")
        earlier = self._in_state("passed")
        overlapping = [one for one in earlier if not one.origins <= passed]
        kept = overlapping[-ABSENT_KEPT:]
        self._write(passed, "passed", instead_of=[one for one in earlier if one not in kept])
        self.release(passing)


def _origins_of(deliveries: Iterable[Delivery]) -> set[str]:
    return {origin for delivery in deliveries for origin in delivery.origins}
