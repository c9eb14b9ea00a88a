"""The functions that run a whole job."""

from __future__ import annotations

import datetime
from pathlib import Path

from pipelines.api.arguments import Names, Place, as_list
from pipelines.api.calls import RAY_TRAIN, api_function, open_session
from pipelines.demo.results import DemoResult
from pipelines.nightly.config import NightlyConfig, parse_date, today
from pipelines.nightly.results import NightlyResult
from pipelines.runtime.environments import in_ray_job
from pipelines.storage.location import Location


@api_function
def demo(folder: Place = "riskheads-demo", *, workspace: Place | None = None) -> DemoResult:
    """Run both heads on generated data, from import to a week of nights and the monitor's page."""
    root = Location.of(folder)
    with open_session(workspace, root / "workspace", embedded=True, warm_up=RAY_TRAIN) as session:
        from pipelines.demo import driver

        return driver.demo(session, root)


@api_function
def nightly(
    config: Place,
    *,
    date: str | datetime.date | None = None,
    only: Names | None = None,
    replace: bool = False,
    dry_run: bool = False,
    accept_drift: bool = False,
    workspace: Place | None = None,
) -> NightlyResult:
    """Import, retrain, promote, score, publish and monitor, for every model in CONFIG."""
    file = Path(config)
    chosen = NightlyConfig.read(file)
    if only:
        chosen = chosen.only(as_list(only))
    night = parse_date(str(date)) if date else today()
    named_in_file = Location.of(chosen.workspace, file.parent) if chosen.workspace else None
    with open_session(workspace, named_in_file) as session:
        from pipelines.nightly import driver

        lasting = None if in_ray_job() else str(file.resolve())  # a job has only a copy
        return driver.nightly(session, chosen, file.parent, night, replace, dry_run, accept_drift, lasting)
