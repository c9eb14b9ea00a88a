"""What the record of a model's champions says."""

from typing import TYPE_CHECKING

from pipelines.registry.records import ROLLBACK, Move, Version

if TYPE_CHECKING:
    from pipelines.registry.versions import Registry


def is_suspended(moves: list[Move]) -> bool:
    """Whether nightly promotion is off."""
    return bool(moves) and moves[-1].kind == ROLLBACK


def earlier_champions(moves: list[Move], current: int) -> list[int]:
    """Those that a rollback can still reach, oldest first."""
    line: list[int] = []
    for move in moves:
        if move.kind == ROLLBACK and move.to in line:
            while line[-1] != move.to:
                line.pop()
        elif not line or line[-1] != move.to:
            line.append(move.to)
    if line and line[-1] == current:
        line.pop()
    return line


def withdrawn_twin(registry: "Registry", version: Version) -> Version | None:
    """The version with these weights that a rollback withdrew and nobody has promoted since, if there is one."""
    withdrawn: set[int | None] = set()
    for move in registry.moves(version.name):
        if move.kind == ROLLBACK:
            withdrawn.add(move.from_)
        withdrawn.discard(move.to)
    if not withdrawn:
        return None
    if version.number in withdrawn:
        return version
    weights = registry.download(version).model.weights_checksum()
    for other in registry.versions(version.name):
        bundle = registry.readable(other) if other.number in withdrawn else None
        if bundle and bundle.model.weights_checksum() == weights:
            return other
    return None
