"""How many workers the user asks for."""

import re
from dataclasses import dataclass
from typing import Self

from pipelines.base.errors import UsageError


@dataclass(frozen=True)
class Workers:
    least: int
    most: int

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        if text is None:
            return None
        counts = re.fullmatch(r"([1-9]\d*)(?::(\d+))?", text.strip())
        if not counts or int(counts[2] or counts[1]) < int(counts[1]):
            raise UsageError(f"Workers can't be {text!r}.", "Give a count such as 2, or a range such as 1:4.")
        return cls(int(counts[1]), int(counts[2] or counts[1]))
