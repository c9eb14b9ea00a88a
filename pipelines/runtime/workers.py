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
    def parse(cls, text: str | int | None) -> Self | None:
        if text is None:
            return None
        counts = re.fullmatch(r"(?P<least>[1-9]\d*)(?::(?P<most>\d+))?", str(text).strip())
        if counts:
            least, most = int(counts["least"]), int(counts["most"] or counts["least"])
            if least <= most:
                return cls(least, most)
        raise UsageError(f"Workers can't be {text!r}.", "Give a count such as 2, or a range such as 1:4.")
