"""The monitor's job in Evidently, which has no expected figures: `python with_evidently.py SCORES LABELS PAGE`."""

import os
import sys

os.environ["DO_NOT_TRACK"] = "1"

import evidently
import pandas as pd
from evidently import metrics

scores, labels, page = sys.argv[1:]
rows = pd.read_parquet(scores).merge(pd.read_parquet(labels), on=["customer_id", "as_of"])
rows["truth"] = (rows["label"] == "late").astype(int)
task = evidently.BinaryClassification(target="truth", prediction_probas="score")
definition = evidently.DataDefinition(classification=[task])
report = evidently.Report([metrics.RocAuc(), metrics.LogLoss(), metrics.Precision(), metrics.Recall()])
for _, night in rows.groupby("as_of"):
    snapshot = report.run(evidently.Dataset.from_pandas(night[["truth", "score"]], definition))
snapshot.save_html(page)
