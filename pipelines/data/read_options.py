"""How to read features that aren't laid out under our names and shapes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Self

import torch

from heads.specs import HeadSpec
from pipelines.base.config import MAX_REJECTS
from pipelines.base.errors import DataError, UsageError, did_you_mean

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def torch_dtype(name: str | torch.dtype | None) -> torch.dtype | None:
    if name not in (None, *DTYPES, *DTYPES.values()):
        raise UsageError(f"There is no dtype {name}.", f"Choose from: {', '.join(DTYPES)}.")
    return DTYPES[name] if isinstance(name, str) else name


def known_columns(spec: HeadSpec | type[HeadSpec]) -> list[str]:
    names = (spec.id_column, spec.date_column, spec.group_column, *spec.feature_columns)
    return [name for name in (*names, *spec.input_columns, *spec.label_columns) if name]


@dataclass(frozen=True)
class ReadOptions:
    columns: Mapping[str, str] = field(default_factory=dict)  # our name to theirs
    shape: tuple[int, ...] | None = None
    backbone: str | None = None
    max_rejects: float = MAX_REJECTS

    @classmethod
    def parse(cls, columns: Mapping[str, str], shape: str | None, backbone: str | None, max_rejects: float) -> Self:
        if shape is not None and not re.fullmatch(r"\[?([1-9]\d*\s*[,x]\s*)?[1-9]\d*\]?", shape.strip()):
            raise UsageError(f"The shape can't be {shape!r}.", "Give one row's positions and width, such as 8,10240.")
        return cls(columns, tuple(map(int, re.findall(r"\d+", shape))) if shape else None, backbone, max_rejects)

    def check(self, spec: HeadSpec) -> None:
        for ours in self.columns:
            if ours not in known_columns(spec):
                hint = did_you_mean(ours, known_columns(spec))
                raise UsageError(f"The {spec.kind} head has no column {ours}.", f"Write ours=theirs. {hint}")

    def feature_names(
        self, names: Sequence[str], spec: HeadSpec, source: object, cached: bool = False
    ) -> dict[str, str]:
        """Their names to ours, for a file of features. A mapping that would be ignored is an error."""
        renamed = dict(zip(names, self.our_names(names, known_columns(spec), source), strict=True))
        for ours, theirs in self.columns.items():
            # A label may be in a label table, and a cache has its own name for features.
            elsewhere = ours in spec.label_columns or (cached and ours in spec.feature_columns)
            if ours not in renamed.values() and not elsewhere:
                raise DataError(f"{source} has no column {theirs}.", did_you_mean(theirs, names))
            if cached and ours in spec.import_columns and renamed.get(ours) != ours:
                raise DataError(
                    f"{source} was imported without --column {ours}={theirs}.", "Import its source again with that."
                )
        return renamed

    def our_names(self, names: Sequence[str], known: Sequence[str], source: object) -> list[str]:
        """`names` with ours in place of theirs, whatever the letter case. Other columns keep their names."""
        renamed = list(names)
        for ours in known:
            wanted = self.columns.get(ours, ours)
            found = [name for name in names if name == wanted] or [
                name for name in names if _fold(name) == _fold(wanted)
            ]
            # A mapping may be meant for another file, such as the labels. Not if it just misses a column here.
            others = set(names) - {*known, *self.columns.values()}
            if not found and ours in self.columns and (near := get_close_matches(wanted, others, 1, cutoff=0.85)):
                raise DataError(f"{source} has no column {wanted}.", f"Did you mean {near[0]}?")
            if len(found) > 1:
                raise DataError(f"{source} has both {found[0]} and {found[1]}.", f"Choose with --column {ours}=NAME.")
            if found and (ours in self.columns or found[0] not in self.columns.values()):
                renamed = [f"input_{name}" if name == ours else name for name in renamed]
                renamed[names.index(found[0])] = ours
        return renamed


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
