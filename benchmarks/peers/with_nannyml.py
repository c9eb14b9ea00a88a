"""The monitor's job in NannyML: `python with_nannyml.py SCORES LABELS PAGE`. The first night is its reference."""

import os
import sys
from pathlib import Path

os.environ["NML_DISABLE_USAGE_LOGGING"] = "1"

import nannyml
import pandas as pd

scores, labels, page = sys.argv[1:]
rows = pd.read_parquet(scores).merge(pd.read_parquet(labels), "left", ["customer_id", "as_of"])
rows["truth"] = rows["label"].map({"ok": 0, "late": 1})
rows["flagged"], rows["night"] = (rows["band"] == "late").astype(int), pd.to_datetime(rows["as_of"])
first = rows["night"] == rows["night"].min()
options = {
    "y_pred_proba": "score",
    "y_pred": "flagged",
    "y_true": "truth",
    "timestamp_column_name": "night",
    "chunk_period": "D",
    "metrics": ["roc_auc", "average_precision", "precision", "recall"],
    "problem_type": "classification_binary",
}
with Path(page).open("w") as file:
    for tool in (nannyml.CBPE, nannyml.PerformanceCalculator):
        fitted = tool(**options).fit(rows[first])
        result = fitted.estimate(rows[~first]) if tool is nannyml.CBPE else fitted.calculate(rows[~first])
        file.write(result.plot().to_html(include_plotlyjs=False))
