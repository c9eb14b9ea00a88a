"""Clips and their masks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional as F

from heads.danger.published import inputs_from_scores
from heads.danger.settings import MAX_FRAMES, TIME, VALID, DangerFitted, DangerOptions
from heads.rows import Array, Arrays, ColumnError, Problems, RowSummary
from heads.rows.ragged import by_row, count_by_row, padded
from heads.rows.sequences import Sequences, column_of, frame_mask, list_lengths, masked, per_frame, to_lists
from heads.rows.windows import FRAME_INDEX
from heads.spec import Inputs, SettingValues, Tensors

CUT_VIDEOS = "for whole videos, give a --window that fits, and video_id in place of clip_id"


def clip_lengths(table: pa.Table) -> Array:
    """Of prepared rows, with their padding."""
    return list_lengths(column_of(table, VALID), VALID)


def valid_flags(table: pa.Table) -> Array:
    """For every frame of prepared rows, end to end."""
    flags: Array = column_of(table, VALID).flatten().to_numpy(zero_copy_only=False)
    return flags


def last_times(table: pa.Table) -> Array:
    """Of each clip's last valid frame, or NaN. Times that can't be read are no reason not to score a clip."""
    lengths = clip_lengths(table)
    if TIME in table.column_names:
        with suppress(ColumnError):
            times, _ = per_frame(table, TIME, lengths, Problems(len(table)))
            last = by_row(np.maximum, np.arange(len(times)) * valid_flags(table), lengths, 0)
            return np.where(np.isfinite(times[last]), times[last], np.nan)
    return np.full(len(table), np.nan)


def _valid_counts(table: pa.Table) -> Array:
    return count_by_row(valid_flags(table), clip_lengths(table))


class DangerInputs(Inputs):
    options: DangerOptions
    fitted: DangerFitted

    def prepare(
        self, table: pa.Table, column: str, sequences: Sequences, dtype: torch.dtype | None, problems: Problems
    ) -> tuple[pa.Table, Sequences]:
        lengths = sequences.lengths
        problems.add(lengths > MAX_FRAMES, f"wrong shape: more than {MAX_FRAMES} frames; {CUT_VIDEOS}")
        valid = frame_mask(table, VALID, lengths, problems)
        if VALID in table.column_names:
            table = table.drop_columns(VALID)
        frames = masked(sequences.values, valid, dtype)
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

    def times(self, table: pa.Table) -> Array:
        return last_times(table)

    def arrays(self, table: pa.Table) -> Arrays:
        return {VALID: padded(valid_flags(table), clip_lengths(table))}

    def from_scores(self, scores: pa.Table) -> dict[str, pa.Array]:
        return inputs_from_scores(scores)

    def typical_vector(self, features: Tensor, inputs: Tensors) -> Tensor:
        valid = inputs[VALID]
        first_valid = torch.arange(len(valid), device=valid.device), valid.int().argmax(1)
        return features[inputs[FRAME_INDEX][first_valid] if FRAME_INDEX in inputs else first_valid].float()

    def mean_vector(self, features: Tensor, inputs: Tensors) -> Tensor:
        valid = inputs[VALID]
        if FRAME_INDEX in inputs:
            sums = F.embedding_bag(inputs[FRAME_INDEX], features.float(), mode="sum", per_sample_weights=valid.float())
        else:
            sums = (features * valid[..., None]).sum(1, dtype=torch.float32)
        return sums / valid.sum(1, keepdim=True)

    def evident(self, table: pa.Table) -> dict[str, bool]:
        return {} if valid_flags(table).all() else {VALID: True}

    def summarise(self, table: pa.Table, inputs_given: Mapping[str, bool]) -> RowSummary:
        lengths = frozenset(np.unique(clip_lengths(table)).tolist())
        return RowSummary(inputs_given, lengths, int(_valid_counts(table).max(initial=0)))

    def limits(self, seen: Sequence[RowSummary]) -> SettingValues:
        """Where clips vary in length, tomorrow's longest may well be longer than today's."""
        lengths = {length for batch in seen for length in batch.lengths}
        with_room = max((batch.most_valid_frames for batch in seen), default=0) * 3 // 2
        if lengths == {self.options.window}:
            return {"max_frames": self.options.window}
        if len(lengths) == 1:
            return {"max_frames": min(with_room, *lengths)}
        return {"max_frames": with_room or None}
