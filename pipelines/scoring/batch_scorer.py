"""One model's work on a batch of rows: its scores, with what publishing and drift checks need beside them."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch

from heads.checksums import checksum
from heads.compute.precision import Compute
from heads.decoding import rejected_rows
from heads.rows import Array, Problems, Rows
from heads.rows.sequences import tensor_to_lists
from heads.rows.windows import FRAME, FRAME_INDEX
from heads.scorer import OVERFLOW, Scorer
from pipelines.drift.feature_stats import feature_stats
from pipelines.keys.row_keys import group_hashes
from pipelines.quality.linear import LinearModel
from pipelines.quality.scaling import Scaling
from pipelines.scoring.score_file import GROUP, INPUT, LINEAR, OUTPUT, PLACE, SIGNATURE, TIME, ShardScores, prefixed

NO_ROWS = pa.table({})
FINGERPRINT, FINGERPRINTED_VALUES = "fingerprint", 16


class BatchScorer:
    def __init__(
        self, scorer: Scorer, keep: tuple[str, ...], linear: LinearModel | None, scaling: Scaling | None
    ) -> None:
        self._scaling = scaling.to(scorer.compute.device) if scaling else None
        self._scorer, self._spec, self._keep, self._linear = scorer, scorer.spec, keep, linear

    @property
    def compute(self) -> Compute:
        return self._scorer.compute

    @property
    def precision(self) -> str:
        return "fp32" if self.compute.dtype == torch.float32 else "bf16"

    def score(self, rows: Rows) -> ShardScores:
        batch = self._scorer.batch_of(rows)
        spec, table, features, inputs = self._spec, batch.table, batch.features, batch.inputs
        outputs, finite = self._scorer.score(batch)
        stats = feature_stats(spec.inputs.typical_vector(features, inputs), self._scaling)
        place = self._place(rows)
        wanted = (*spec.columns.key(table.column_names), *self._keep, spec.columns.group if place else None)
        kept = table.select([name for name in table.column_names if name in wanted])
        sections = prefixed(INPUT, kept) | prefixed(PLACE, pa.table(place)) | prefixed(OUTPUT, outputs)
        scored = pa.table(sections | prefixed(SIGNATURE, stats))
        if self._linear:
            logits = self._linear.logits(spec.inputs.mean_vector(features, inputs)).cpu().numpy()
            scored = scored.append_column(LINEAR, [tensor_to_lists(logits)])
        scored = scored.append_column(GROUP, [group_hashes(spec, table)])
        scored = scored.append_column(FINGERPRINT, [_fingerprints(features, inputs.get(FRAME_INDEX))])
        if finite.all():
            return ShardScores(scored, NO_ROWS)
        problems = Problems(len(table))
        problems.add(~finite, OVERFLOW)
        return ShardScores(scored.filter(finite), rejected_rows(spec, table, problems))

    def _place(self, rows: Rows) -> dict[str, pa.Array]:
        columns = self._spec.columns
        if not columns.timeline or not {columns.group, columns.timeline.time} <= set(rows.table.column_names):
            return {}
        place = {FRAME: rows.table[FRAME]} if rows.windows else {}
        return place | {TIME: pa.array(self._spec.inputs.times(rows.table), from_pandas=True)}

    def with_content(self, scores: ShardScores) -> ShardScores:
        """A whole shard's scores as they are saved: the rows' fingerprints give way to one digest of them all."""
        scored, values, row_sum = scores.scored, [], 0
        if scores.rejected:
            values.append(group_hashes(self._spec, scores.rejected))
        if scored:
            groups, fingerprints = scored[GROUP].to_numpy(), scored[FINGERPRINT].to_numpy()
            values += [groups, fingerprints]
            row_sum = int((groups * (2 * fingerprints.view(np.uint64) + 1)).sum())
            scored = scored.drop_columns(FINGERPRINT)
        content = checksum(b"".join(some.tobytes() for some in values))
        return replace(scores, scored=scored, content=content, row_sum=row_sum)


def _fingerprints(features: torch.Tensor, frame_index: torch.Tensor | None) -> Array:
    """For each row, a number made from the exact bits of a few of its values. Padding is zero, and adds nothing."""
    step = max(1, features.shape[-1] // FINGERPRINTED_VALUES)
    bits = features[..., ::step].float().contiguous().view(torch.int32)
    if frame_index is not None:
        bits = bits[frame_index]
    return bits.flatten(1).sum(1, dtype=torch.int64).cpu().numpy()
