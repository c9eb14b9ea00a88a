"""How to read features that aren't laid out under our names and shapes."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Self

import torch

from heads.rows.conversion import names_like
from heads.spec import MAX_WIDTH, HeadSpec
from pipelines.base.errors import DataError, UsageError, did_you_mean
from pipelines.base.redaction import has_credentials
from pipelines.base.settings import MAX_REJECTS
from pipelines.features.specs import make_spec
from pipelines.keys.dates import checked_zone

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def torch_dtype(name: str | torch.dtype | None) -> torch.dtype | None:
    if name not in (None, *DTYPES, *DTYPES.values()):
        raise UsageError(f"There is no dtype {name}.", f"Choose from: {', '.join(DTYPES)}.")
    return DTYPES[name] if isinstance(name, str) else name


def checked_backbone(tag: str | None) -> str | None:
    if tag and "://" in tag and has_credentials(tag):
        raise UsageError("The backbone tag has credentials in it, and is stored with models and caches.", "Use a name.")
    return tag


def checked_fps(fps: float | None) -> float | None:
    if fps is not None and not 0 < fps < math.inf:
        raise UsageError(f"fps can't be {fps}.", "Give how many of the features' frames make a second.")
    return fps and float(fps)


def parse_shape(shape: str | Sequence[object] | None) -> tuple[int, ...] | None:
    if shape is None:
        return None
    text = shape if isinstance(shape, str) else ",".join(map(str, shape))
    sizes = tuple(map(int, re.findall(r"\d{1,20}", text)))
    is_shape = re.fullmatch(r"\[?([1-9]\d*\s*[,x]\s*)?[1-9]\d*\]?", text.strip())
    if not is_shape or max(sizes) > MAX_WIDTH:
        raise UsageError(
            f"The shape can't be {text!r}.",
            f"Give one row's positions and width, such as 8,10240, each at most {MAX_WIDTH:,}.",
        )
    return sizes


@dataclass(frozen=True)
class ReadOptions:
    columns: Mapping[str, str] = field(default_factory=dict)  # our name to theirs
    shape: tuple[int, ...] | None = None
    backbone: str | None = None
    max_rejects: float = MAX_REJECTS
    timezone: str | None = None
    window: int | None = None
    stride: int | None = None
    fps: float | None = None
    usual_stride: int | None = None  # an earlier model's, for when neither the user nor a cache says

    @classmethod
    def parse(
        cls,
        columns: Mapping[str, str],
        shape: str | Sequence[object] | None,
        backbone: str | None,
        max_rejects: float,
        timezone: str | None = None,
    ) -> Self:
        return cls(columns, parse_shape(shape), checked_backbone(backbone), max_rejects, checked_zone(timezone))

    def for_videos(self, window: int | None, stride: int | None, fps: float | None) -> Self:
        return replace(self, window=window, stride=stride, fps=checked_fps(fps))

    def following(self, earlier: HeadSpec) -> Self:
        return replace(self, usual_stride=earlier.windowing.stride) if earlier.windowing else self

    def settings(self) -> list[object]:
        """Those that change which rows a file gives, but for what is `applied_to` a spec. Caches hold their digest."""
        return [self.columns, self.shape, *filter(None, [self.timezone, self.fps])]

    def applied_to(self, spec: HeadSpec, source: object = "The data") -> HeadSpec:
        """With this window and stride. A model can take another stride than its own, but no other window."""
        if (self.window or self.stride or self.fps) and not spec.columns.timeline:
            raise UsageError(f"The {spec.kind} head takes no videos.", "Leave out --window, --stride and --fps.")
        if spec.windowing and self.window not in (None, spec.windowing.length):
            raise UsageError(
                f"{source} can't be cut into windows of {self.window} frames: the model's are {spec.windowing.length}.",
                "Leave out --window.",
            )
        given = {name: value for name, value in (("window", self.window), ("stride", self.stride)) if value}
        return make_spec(spec.kind, spec.given() | given) if given else spec

    def check(self, spec: HeadSpec) -> None:
        for ours in self.columns:
            if ours not in spec.columns.known:
                hint = did_you_mean(ours, spec.columns.known)
                raise UsageError(f"The {spec.kind} head has no column {ours}.", f"Write ours=theirs. {hint}")

    def feature_names(
        self, names: Sequence[str], spec: HeadSpec, source: object, cached: bool = False
    ) -> dict[str, str]:
        """`our_names` for a file of features. A mapping that would be ignored is an error."""
        found = self.our_names(names, spec.columns.known, source, [spec.columns.id, spec.columns.group])
        for ours, theirs in self.columns.items():
            # A label may be in a label table, and a cache has its own name for features.
            elsewhere = ours in spec.columns.labels or (cached and ours in spec.columns.features)
            is_the_files_name = ours == spec.columns.group and spec.windowing and spec.columns.id not in found
            if ours not in found and not (elsewhere or is_the_files_name):
                raise DataError(f"{source} has no column {theirs}.", did_you_mean(theirs, names))
            if not cached and ours in spec.columns.labels and found.get(ours) == ours and not names_like(theirs, names):
                found[f"input_{ours}"] = found.pop(ours)  # the user said that the labels are not these
            if cached and ours in spec.columns.masks and found[ours] != ours:
                raise DataError(
                    f"{source} was imported without --column {ours}={theirs}.", "Import its source again with that."
                )
        return found

    def our_names(
        self, names: Sequence[str], known: Sequence[str], source: object, may_share: Collection[str | None] = ()
    ) -> dict[str, str]:
        """Our name for each column, to theirs, in their order. Columns that aren't `known` keep their names.

        A column that is mapped to one of `may_share` still serves as another of them under its own name.
        """
        mapped = set(self.columns.values())
        mapped_for_itself = {theirs for ours, theirs in self.columns.items() if ours not in may_share}
        matched = {}
        for ours in known:
            theirs = self._find(ours, names, known, source)
            claimed = mapped_for_itself if ours in may_share else mapped
            if theirs is not None and (ours in self.columns or theirs not in claimed):
                matched[ours] = theirs
        found: dict[str, str] = {}
        for name in names:
            if serves_as := [ours for ours, theirs in matched.items() if theirs == name]:
                found |= dict.fromkeys(serves_as, name)
            else:
                found[f"input_{name}" if name in matched else name] = name
        return found

    def _find(self, ours: str, names: Sequence[str], known: Sequence[str], source: object) -> str | None:
        wanted = self.columns.get(ours, ours)
        found = names_like(wanted, names)
        if len(found) > 1:
            raise DataError(f"{source} has both {found[0]} and {found[1]}.", f"Choose with --column {ours}=NAME.")
        # A mapping may be meant for another file, such as the labels. Not if it just misses a column here.
        others = set(names) - {*known, *self.columns.values()}
        if not found and ours in self.columns and (near := get_close_matches(wanted, others, 1, cutoff=0.85)):
            raise DataError(f"{source} has no column {wanted}.", f"Did you mean {near[0]}?")
        return found[0] if found else None
