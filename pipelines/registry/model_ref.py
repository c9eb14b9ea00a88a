"""How users name a model: `name`, `name/3`, `name@alias`, or any of those after `models:/`."""

import re
from dataclasses import dataclass
from typing import Self

from pipelines.base.errors import UsageError

CHAMPION, CHALLENGER = "champion", "challenger"
# Names go into paths and registry filters.
NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}"


def checked_name(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise UsageError(
            f"{name!r} can't name a model.", "Use up to 128 letters, digits, dots, dashes and underscores."
        )
    return name


@dataclass(frozen=True)
class ModelRef:
    name: str
    version: int | None = None
    alias: str | None = None

    @classmethod
    def parse(cls, text: str, default_alias: str = CHAMPION) -> Self:
        found = re.fullmatch(rf"(?:models:/)?({NAME})(?:/(\d+)|/(latest)|@([\w-]+))?", text)
        if not found:
            raise UsageError(f"{text!r} does not name a model.", "Write name, name/3 or name@alias.")
        name, number, latest, alias = found.groups()
        return cls(name, int(number)) if number else cls(name, alias=latest or alias or default_alias)

    def __str__(self) -> str:
        return f"{self.name}@{self.alias}" if self.alias else f"{self.name}/{self.version}"
