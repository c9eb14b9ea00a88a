"""The registered model as MLflow runs it. This file is copied into each version, and needs `heads` alone."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel, PythonModelContext

from heads.model import Model
from heads.rows import ColumnError
from heads.scorer import Scorer


class RiskHead(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        # fp32, so that a row's score doesn't depend on the hardware or on the rows beside it.
        self.scorer = Scorer(Model.load(context.artifacts["head"]), "fp32")

    def predict(self, context: PythonModelContext, model_input: pd.DataFrame, params: None = None) -> pd.DataFrame:  # type: ignore[override]
        """Whatever the hint says, MLflow passes on what it is given: a frame, a dict of columns, or records."""
        columns: Any = model_input if isinstance(model_input, Mapping | pd.DataFrame) else _frame_of(model_input)
        try:
            scores = self.scorer.score_columns(**{str(name): columns[name] for name in columns})
        except ColumnError as error:  # the server hides the message of any other exception
            raise MlflowException.invalid_parameter_value(str(error)) from error
        frame = scores.to_pandas()
        for field in scores.schema:
            if pa.types.is_list(field.type):  # as Python lists, whose nulls reach JSON as null and not as NaN
                frame[field.name] = scores[field.name].to_pylist()
        return frame.set_axis(columns.index) if len(frame) and isinstance(columns, pd.DataFrame) else frame


def _frame_of(records: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    """The server wraps each value of a record in an array, single ones too."""
    plain = [
        {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in record.items()}
        for record in records
    ]
    return pd.DataFrame(plain, dtype=object)


set_model(RiskHead())
