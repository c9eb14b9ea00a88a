"""A run of real nights from one nightly file: `python -m benchmarks.nights DATA FOLDER`.

DATA has `nights/DATE/` and `labels.parquet`, with the classes ok and late. Each night's labels come three nights
late, but for the first night's, which make the first model. It prints expected against true figures, and checks the
monitor's against scikit-learn's.
"""

import os
import shutil
import sys
from pathlib import Path

import polars as pl
from sklearn import metrics

import riskheads
from pipelines.monitoring.results import NightFigures

LATE = 3
CONFIG = """\
workspace: workspace
models:
  - name: late
    head: probability
    data: features/{date}
    to: scores
    labels: labels
    shadow: true
    retrain: {data: features, labels: labels, head: {classes: [ok, late]}}
"""


def largest_error(night: NightFigures, folder: Path, labels: pl.DataFrame) -> float:
    rows = pl.read_parquet(folder / f"scores/date={night.date}/scores.parquet").join(labels, ["customer_id", "as_of"])
    truth, scores = rows["label"] == "late", rows["score"].cast(pl.Float64)
    theirs = {
        "auroc": metrics.roc_auc_score(truth, scores),
        "average_precision": metrics.average_precision_score(truth, scores),
        "log_loss": metrics.log_loss(truth, scores),
        "brier": metrics.brier_score_loss(truth, scores),
        "accuracy": metrics.accuracy_score(rows["label"], rows["band"]),
    }
    return max(abs(night.metrics[name] - value) for name, value in theirs.items())


def main() -> None:
    data, folder = map(Path, sys.argv[1:])
    nights, labels = sorted((data / "nights").iterdir()), pl.read_parquet(data / "labels.parquet")
    (folder / "labels").mkdir(parents=True)
    (folder / "nightly.yaml").write_text(CONFIG)
    for index, night in enumerate(nights):
        shutil.copytree(night, folder / "features" / night.name)
        known = nights[max(0, index - LATE)].name
        labels.filter(pl.col("as_of").cast(pl.String) == known).write_parquet(folder / f"labels/{known}.parquet")
        os.environ["RISKHEADS_TODAY"] = night.name
        print(riskheads.nightly(folder / "nightly.yaml"), flush=True)
    result = riskheads.monitor(folder / "scores", labels=data / "labels.parquet", workspace=folder / "workspace")
    print("| night | version | positives | precision | recall | AUROC |")
    for one in result.nights:
        pairs = [(getattr(one.expected, name), getattr(one.actual, name)) for name in ("precision", "recall", "auroc")]
        cells = " | ".join(f"{expected:.2f}, {actual:.2f}" for expected, actual in pairs)
        print(
            f"| {one.date} | {one.model_version} | {one.expected.positives:.0f}, {one.actual.positives:.0f} | {cells} |"
        )
    print(f"Furthest from scikit-learn: {max(largest_error(one, folder, labels) for one in result.nights):.1e}")
    print(result)


if __name__ == "__main__":
    main()
