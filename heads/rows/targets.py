"""What the labels of some rows ask of a head."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from heads.rows import Array, Arrays
from heads.rows.ragged import padded, positions, starts_of


@dataclass(frozen=True)
class Targets:
    """The values of rows that are not `labelled` mean nothing.

    `arrays` have one entry a row. `frames` have one entry a frame, with the rows end to end and `lengths` long,
    so that one long clip costs the others nothing.
    """

    arrays: Arrays
    labelled: Array
    frames: Arrays = field(default_factory=dict)
    lengths: Array = field(default_factory=lambda: np.empty(0, np.int64))

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name]

    def __len__(self) -> int:
        return len(self.labelled)

    @cached_property
    def _starts(self) -> Array:
        return starts_of(self.lengths)

    def take(self, rows: Array) -> "Targets":
        arrays = {name: values[rows] for name, values in self.arrays.items()}
        if not self.frames:
            return Targets(arrays, self.labelled[rows])
        wanted = positions(self._starts[rows], self.lengths[rows])
        frames = {name: values[wanted] for name, values in self.frames.items()}
        return Targets(arrays, self.labelled[rows], frames, self.lengths[rows])

    def as_batch(self) -> Arrays:
        """Everything by name, with the frames as [N, T]."""
        return self.arrays | {name: padded(values, self.lengths) for name, values in self.frames.items()}

    @classmethod
    def joined(cls, pieces: Sequence["Targets"]) -> "Targets":
        if not pieces:
            return cls({}, np.empty(0, bool))
        return cls(
            joined_arrays([piece.arrays for piece in pieces]),
            np.concatenate([piece.labelled for piece in pieces]),
            joined_arrays([piece.frames for piece in pieces]),
            np.concatenate([piece.lengths for piece in pieces]),
        )


def joined_arrays(pieces: Sequence[Arrays]) -> Arrays:
    if not pieces:
        return {}
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
