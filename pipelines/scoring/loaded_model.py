"""A model in the caller's memory, for rows that are there too."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TypeVar

import pyarrow as pa

from heads.compute.precision import Precision
from heads.model import Model
from heads.rows.sequences import Sequences
from heads.scorer import Scorer
from pipelines.base.errors import DataError
from pipelines.base.process_state import READ_ONLY_WARNING
from pipelines.features.read_options import ReadOptions, parse_shape
from pipelines.features.specs import column_errors
from pipelines.registry.records import Version
from pipelines.scoring.frames import Frame, as_frame

F = TypeVar("F")
BATCH_VALUES, FIRST_BATCH_ROWS = 8 << 20, 64
SOURCE = "The frame"


class LoadedModel:
    """It needs neither the workspace nor the registry any more."""

    def __init__(self, version: Version, model: Model, precision: Precision) -> None:
        self.model_name, self.model_version = version.name, version.number
        self._spec, self._scorer = model.spec, Scorer(model, precision)

    def __repr__(self) -> str:
        return f"<{self.model_name}/{self.model_version}: a {self._spec.kind} head on features {self._spec.width} wide>"

    def predict(
        self, frame: F, *, column: Mapping[str, str] | None = None, shape: str | Sequence[int] | None = None
    ) -> F:
        """The columns that `score` publishes, in the order and the kind of `frame`. A bad row raises DataError."""
        rows = as_frame(frame)
        options = ReadOptions({ours: str(theirs) for ours, theirs in (column or {}).items()}, parse_shape(shape))
        options.check(self._spec)
        names = options.feature_names(rows.names, self._spec, SOURCE)
        with column_errors(SOURCE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", READ_ONLY_WARNING)
            scores = self._scores(rows, names, options.shape)
        scores = scores.append_column("model_name", pa.repeat(self.model_name, len(scores)))
        scores = scores.append_column("model_version", pa.repeat(self.model_version, len(scores)))
        keys = {ours: names[ours] for ours in self._spec.columns.key(list(names)) if ours in names}
        predicted: F = rows.with_keys(keys, scores)
        return predicted

    def _scores(self, frame: Frame, names: Mapping[str, str], shape: tuple[int, ...] | None) -> pa.Table:
        columns = self._spec.columns
        feature = next((name for name in columns.features if name in names), None)
        if feature is None:
            raise DataError(
                f"{SOURCE} has no column {' or '.join(columns.features)}; "
                f"it has {', '.join(frame.names[:30]) or 'none'}.",
                f'Name yours with column={{"{next(iter(columns.features))}": "NAME"}}.',
            )
        others = [name for name in columns.inputs if name in names]
        pieces, done, batch_rows = [], 0, FIRST_BATCH_ROWS
        while done < frame.rows:
            rows = slice(done, done + batch_rows)
            sequences = self._features(frame, names[feature], rows, columns.features[feature], shape)
            given = {name: frame.column(names[name], rows) for name in others}
            pieces.append(self._scorer.score_sequences(feature, sequences, given, first_row=done))
            done += len(sequences.lengths)
            batch_rows = max(1, BATCH_VALUES * len(sequences.lengths) // sequences.values.numel())
        return pa.concat_tables(pieces) if pieces else self._scorer.no_scores()

    def _features(self, frame: Frame, name: str, rows: slice, axes: int, shape: tuple[int, ...] | None) -> Sequences:
        if shape is None or axes == 1:
            return frame.features(name, rows, axes, flat_width=None)
        sequences = frame.features(name, rows, axes, flat_width=shape[-1])
        return sequences.only_of_length(shape[0]) if len(shape) == 2 else sequences
