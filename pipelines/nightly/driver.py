"""`nightly`: every model's night, checked first, with one model's failure kept from the others."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import Any

from pipelines.base.errors import RiskheadsError, UsageError, explain
from pipelines.base.progress import note
from pipelines.nightly.config import NightlyConfig
from pipelines.nightly.model_night import Night
from pipelines.reports import pages
from pipelines.session import Session


class _Outcome:
    def __init__(self, night: Night) -> None:
        self.night = night
        self.errors: list[RiskheadsError] = []
        self.entry: dict[str, Any] = {"name": night.config.name, "to": str(night.request.out), "errors": []}
        self.can_score = self.can_retrain = True

    @contextmanager
    def step(self, stops_scoring: bool = True) -> Iterator[None]:
        """A failed retraining leaves a champion to score with; any other failure ends this model's night."""
        try:
            yield
        except Exception as error:
            logging.getLogger(__name__).exception("%s failed", self.entry["name"])
            failure = explain(error) or RiskheadsError(f"{type(error).__name__}: {error}", "The log has the traceback.")
            note(f"{self.entry['name']} failed: {failure}", "red")
            self.errors.append(failure)
            self.entry["errors"].append(f"{failure.problem} {failure.remedy}".strip())
            self.entry |= {key: value for key, value in failure.details.items() if key == "drift"}
            self.can_retrain, self.can_score = False, self.can_score and not stops_scoring


def nightly(
    session: Session,
    config: NightlyConfig,
    folder: Path,
    night: date,
    replace: bool,
    dry_run: bool,
    accept_drift: bool = False,
) -> dict[str, Any]:
    outcomes = [_Outcome(Night(session, model, folder, night, replace, accept_drift)) for model in config.models]
    outputs = [outcome.night.request.out for outcome in outcomes]
    if shared := [out for out in outputs if outputs.count(out) > 1]:
        raise UsageError(f"Two models publish to {shared[0]}.", "Give each its own `to`.")
    tracker = session.tracker  # a dead server fails every model, so it ends the night here
    filled = [cache for outcome in outcomes for cache in outcome.night.fills]
    for outcome in outcomes:
        with outcome.step():
            outcome.night.check(filled)
        if outcome.can_score:
            with outcome.step(stops_scoring=False):
                outcome.night.check_retraining(filled)
    result: dict[str, Any] = {
        "date": night.isoformat(),
        "dry_run": dry_run,
        "models": [outcome.entry for outcome in outcomes],
    }
    if dry_run:
        return _concluded(result, outcomes)
    with tracker.run("nightly", night.isoformat()) as run:
        for outcome in outcomes:  # imports come first, since one model may score a cache that another fills
            with outcome.step():
                if outcome.can_score and (imported := outcome.night.run_import()):
                    outcome.entry["import"] = imported
        unfilled = [cache for outcome in outcomes if "import" not in outcome.entry for cache in outcome.night.fills]
        for outcome in outcomes:
            with outcome.step():
                if outcome.can_score:
                    outcome.night.require_fresh(unfilled)
            _retrain_and_score(outcome)
        result |= {
            "run_id": run.id,
            "failed": [outcome.entry["name"] for outcome in outcomes if "score" not in outcome.entry],
        }
        page = pages.render("nightly/summary.html", r=result)
        summary = session.workspace.night(night.isoformat()) / f"summary-{run.id}.html"
        with suppress(OSError):  # on a full disk, the models' own errors say more than this one would
            summary.write(page.encode())
            run.log_text("summary.html", page)
        return _concluded(result | {"summary": str(summary)}, outcomes)


def _retrain_and_score(outcome: _Outcome) -> None:
    with outcome.step(stops_scoring=False):
        if outcome.can_retrain and (retrained := outcome.night.run_retraining()):
            outcome.entry["retrain"] = retrained
    with outcome.step():
        if outcome.can_score:
            outcome.entry["score"] = outcome.night.run_scoring()
            outcome.entry["drift"] = outcome.entry["score"]["drift"]


def _concluded(result: dict[str, Any], outcomes: list[_Outcome]) -> dict[str, Any]:
    """The exit code is that of the first failure."""
    if failed := [outcome for outcome in outcomes if outcome.errors]:
        names = ", ".join(outcome.entry["name"] for outcome in failed)
        raise type(failed[0].errors[0])(
            f"{len(failed)} of {len(outcomes)} models had a failure: {names}. {failed[0].errors[0].problem}",
            failed[0].errors[0].remedy,
            result,
        )
    return result
