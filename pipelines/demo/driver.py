"""`demo`: both heads on generated data, from import to scores, a report and the monitor's page."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from heads.spec import SettingValues
from pipelines.base.errors import UsageError
from pipelines.demo import demo_data, week
from pipelines.demo.results import DemoModel, DemoResult
from pipelines.evaluation import driver as evaluating
from pipelines.evaluation.held_out import EvaluateRequest
from pipelines.features.rejects import to_parquet
from pipelines.features.specs import make_spec
from pipelines.importing import driver as importing
from pipelines.promotion import driver as promoting
from pipelines.registry.model_ref import ModelRef
from pipelines.runtime.workers import Workers
from pipelines.scoring import driver as scoring
from pipelines.session import Session
from pipelines.storage.location import Location
from pipelines.training import driver as training
from pipelines.training.request import TrainRequest
from pipelines.training.settings import TrainSettings

WORKSPACE, CUSTOMER_WIDTH = "workspace", 128
NIGHTLY = """\
# Run it with: riskheads nightly nightly.yaml
# Paths are relative to this file, may be s3:// or gs:// URIs, and may contain {date}.
workspace: workspace

models:
  - name: dashcam
    sources: [data/dashcam/new]   # imported first; files that the cache already has cost nothing
    cache: cache/dashcam-new      # what gets scored, unless `data` names something else
    to: nightly/dashcam           # scores land in nightly/dashcam/date=YYYY-MM-DD/
    keep: [video_id]              # input columns to copy into the scores
    on_drift: warn                # or block, which publishes nothing that has drifted

  - name: fraud
    data: data/fraud/new          # ordinary Parquet, read directly
    to: nightly/fraud
    retrain:                      # trains when the data or these settings have changed
      data: cache/fraud
      # labels: labels/{date}.csv # for labels that arrive after the features
      promote_on: data/fraud/new  # the challenger has to beat the champion here
      train: {epochs: 12}
"""


@dataclass(frozen=True)
class Example:
    name: str
    head: str
    options: SettingValues
    generate: Callable[[int], pa.Table]


EXAMPLES = (
    Example("dashcam", "danger", {"hidden": 64}, partial(demo_data.clips, 120, 256)),
    Example("fraud", "probability", {}, partial(demo_data.customers, 2000, CUSTOMER_WIDTH)),
)


def demo(session: Session, folder: Location) -> DemoResult:
    config = folder / "nightly.yaml"
    if not config.exists():
        if any(entry.base_name != WORKSPACE for entry in folder.entries()):
            raise UsageError(f"{folder} is not empty.", "Give the demo a new folder.")
        config.write(NIGHTLY.encode())
    models = [_run(session, folder, example) for example in EXAMPLES]
    monitor = week.run_nights(session, folder, "fraud", CUSTOMER_WIDTH)
    return DemoResult(models=models, workspace=str(session.workspace.root), nightly_config=str(config), monitor=monitor)


def _run(session: Session, folder: Location, example: Example) -> DemoModel:
    name, spec = example.name, make_spec(example.head, example.options)
    past, new, cache = folder / f"data/{name}/past", folder / f"data/{name}/new", folder / f"cache/{name}"
    for seed, place in enumerate((past, past, new), 1):
        if not (file := place / f"part-{seed}.parquet").exists():
            file.write(to_parquet(example.generate(seed)))
    importing.import_sources(session, importing.ImportRequest(spec, [past], cache))
    capacity = session.cluster.capacity()
    count = 2 if (capacity.gpus or capacity.cpus) >= 2 else 1
    request = TrainRequest(name, spec, TrainSettings(epochs=10, batch_size=64), cache, workers=Workers(count, count))
    version = session.registry.resolve(ModelRef(name, training.train(session, request).model_version))
    if not session.registry.champion(name):
        promoting.promote(session, version, EvaluateRequest(new))
    scored = scoring.score(session, version, scoring.ScoreRequest(new, folder / f"scores/{name}"))
    judged = evaluating.evaluate(session, version, EvaluateRequest(new))
    return DemoModel(
        model_name=name,
        model_version=version.number,
        rows=scored.rows_in,
        auroc=judged.metrics["auroc"],
        average_precision=judged.metrics["average_precision"],
        scores=scored.scores,
        report=judged.report,
    )
