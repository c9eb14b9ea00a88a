"""The names of a head's columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Timeline:
    """The columns with an entry a frame, of a head whose rows may be cut from videos."""

    time: str
    mask: str
    labels: tuple[str, ...]
    of_a_video: Mapping[str, str]  # what such a label is called where it is one number for a whole video


@dataclass(frozen=True)
class Columns:
    id: str
    features: Mapping[str, int]  # each name that features may have, and the axes of one row of them
    labels: tuple[str, ...]
    date: str | None = None  # completes the key, where the data has it
    group: str | None = None  # rows that share it are near-copies of each other
    inputs: tuple[str, ...] = ()  # optional, and read whenever they are there
    masks: tuple[str, ...] = ()  # the inputs that tell padding from real positions, and are applied on import
    numbered: tuple[str, ...] = ()  # labels whose classes have no names here
    timeline: Timeline | None = None  # then the head has the options `window` and `stride`

    @property
    def known(self) -> list[str]:
        names = (self.id, self.date, self.group, *self.features, *self.inputs, *self.labels)
        return [name for name in names if name]

    @property
    def for_scoring(self) -> list[str]:
        return [name for name in (self.id, self.date, *self.features, *self.inputs) if name]

    @property
    def for_labelling(self) -> tuple[str, ...]:
        return (*self.labels, *self.inputs, self.group or self.id)

    @property
    def cached_feature(self) -> str:
        """A cache stores the last of the `features`."""
        return list(self.features)[-1]

    @property
    def rows_have_frames(self) -> bool:
        """Whether a cached row is a sequence of vectors, and not just one."""
        return self.features[self.cached_feature] == 2

    def key(self, present: Sequence[str]) -> list[str]:
        return [self.id, *(name for name in present if name == self.date)]

    def key_and_group(self, present: Sequence[str]) -> list[str]:
        return [*self.key(present), *(name for name in present if name == self.group)]
