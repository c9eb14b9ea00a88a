"""Clips and their masks."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heads.danger.settings import MAX_FRAMES, DangerFitted
from heads.rows import Array, Arrays, Problems, RowSummary
from heads.rows.ragged import any_by_row, count_by_row, padded
from heads.rows.sequences import Sequences, column_of, list_lengths, per_frame, to_lists
from heads.spec import Inputs, SettingValues, Tensors

VALID = "valid_frames"
CUT_VIDEOS = "cut a whole video into clips, and give each a clip_id"


def clip_lengths(table: pa.Table) -> Array:
    """Of prepared rows, with their padding."""
    return list_lengths(column_of(table, VALID), VALID)


def valid_flags(table: pa.Table) -> Array:
    """For every frame of prepared rows, end to end."""
    flags: Array = column_of(table, VALID).flatten().to_numpy(zero_copy_only=False)
    return flags


def _valid_counts(table: pa.Table) -> Array:
    return count_by_row(valid_flags(table), clip_lengths(table))


class DangerInputs(Inputs):
    fitted: DangerFitted

    def prepare(
        self, table: pa.Table, column: str, sequences: Sequences, dtype: torch.dtype | None, problems: Problems
    ) -> tuple[pa.Table, Sequences]:
        lengths = sequences.lengths
        problems.add(lengths > MAX_FRAMES, f"wrong shape: more than {MAX_FRAMES} frames; {CUT_VIDEOS}")
        valid = np.ones(lengths.sum(), bool)
        if VALID in table.column_names:
            mask, present = per_frame(table, VALID, lengths, problems)
            given = np.repeat(present, lengths)
            problems.add(any_by_row(given & (mask != 0) & (mask != 1), lengths), f"{VALID} is not all true or false")
            valid = ~given | (mask == 1)
            table = table.drop_columns(VALID)
        problems.add(~any_by_row(valid, lengths), "no valid frame")
        frames = sequences.values.to(dtype or sequences.values.dtype, copy=not valid.all())
        if not valid.all():
            frames[torch.from_numpy(~valid)] = 0
        return table.append_column(VALID, to_lists(valid, lengths)), Sequences(frames, lengths)

    def check(self, table: pa.Table, inputs_given: Mapping[str, bool], problems: Problems) -> None:
        if self.fitted.max_frames:
            problems.add(
                _valid_counts(table) > self.fitted.max_frames,
                f"too long: this model takes clips of up to {self.fitted.max_frames} frames (head.max_frames); "
                f"{CUT_VIDEOS}",
            )

    def frame_counts(self, table: pa.Table) -> Array:
        return clip_lengths(table)

    def arrays(self, table: pa.Table) -> Arrays:
        return {VALID: padded(valid_flags(table), clip_lengths(table))}

    def typical_vector(self, features: Tensor, inputs: Tensors) -> Tensor:
        first_valid = inputs[VALID].int().argmax(1)
        return features[torch.arange(len(features), device=features.device), first_valid].float()

    def mean_vector(self, features: Tensor, inputs: Tensors) -> Tensor:
        valid = inputs[VALID]
        return (features * valid[..., None]).sum(1, dtype=torch.float32) / valid.sum(1, keepdim=True)

    def evident(self, table: pa.Table) -> dict[str, bool]:
        return {} if valid_flags(table).all() else {VALID: True}

    def summarise(self, table: pa.Table, inputs_given: Mapping[str, bool]) -> RowSummary:
        lengths = frozenset(np.unique(clip_lengths(table)).tolist())
        return RowSummary(inputs_given, lengths, int(_valid_counts(table).max(initial=0)))

    def limits(self, seen: Sequence[RowSummary]) -> SettingValues:
        """Where clips vary in length, tomorrow's longest may well be longer than today's."""
        lengths = {length for batch in seen for length in batch.lengths}
        with_room = max((batch.most_valid_frames for batch in seen), default=0) * 3 // 2
        if len(lengths) == 1:
            return {"max_frames": min(with_room, *lengths)}
        return {"max_frames": with_room or None}
