"""The demo's nights: ordinary ones, labels that come late, and a last night with riskier customers."""

from datetime import date, timedelta
from pathlib import Path

from pipelines.demo import demo_data
from pipelines.evaluation.published import Published
from pipelines.features.read_options import ReadOptions
from pipelines.features.rejects import to_parquet
from pipelines.monitoring import driver as monitoring
from pipelines.monitoring.results import MonitorResult
from pipelines.nightly.config import ModelNight, NightlyConfig
from pipelines.nightly.driver import nightly
from pipelines.scoring.nights import nights_of_one_output
from pipelines.session import Session
from pipelines.storage.location import Location

NIGHTS = [date(2026, 1, 2) + timedelta(days) for days in range(7)]
LABELS_LATE_BY, CUSTOMERS, RISKIER_BY = 2, 1500, 0.7


def run_nights(session: Session, folder: Location, name: str, width: int) -> MonitorResult:
    features, labels, scores = (folder / f"{kind}/{name}" for kind in ("data/nights", "data/labels", "nights"))
    config = NightlyConfig(models=(ModelNight(name=name, data=f"{features}/{{date}}", to=str(scores)),))
    for seed, night in enumerate(NIGHTS, 10):
        if not (file := features / f"{night}/part.parquet").exists():
            shift = RISKIER_BY if night == NIGHTS[-1] else 0
            rows = demo_data.customers(CUSTOMERS + 20 * seed, width, seed, night, shift)
            if night in NIGHTS[:-LABELS_LATE_BY]:
                (labels / f"{night}.parquet").write(to_parquet(rows.select(["customer_id", "as_of", "label"])))
            file.write(to_parquet(rows.drop_columns("label")))
        nightly(session, config, Path(), night, replace=True, dry_run=False)
    return monitoring.monitor(Published(session, nights_of_one_output(scores), labels, ReadOptions()), scores)
