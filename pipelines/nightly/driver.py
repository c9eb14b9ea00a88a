"""`nightly`: every model's night, checked first, with one model's failure kept from the others."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date
from functools import partial
from pathlib import Path

from pipelines.base.errors import RiskheadsError, UsageError, explain
from pipelines.base.progress import note, warn
from pipelines.drift.results import BlockedByDrift
from pipelines.features.cache.erased import again_if_forgotten
from pipelines.nightly.config import NightlyConfig
from pipelines.nightly.model_night import Night
from pipelines.nightly.results import ModelNightResult, NightlyResult
from pipelines.registry.model_ref import ModelRef
from pipelines.registry.records import Version
from pipelines.reports import pages
from pipelines.scoring import sharing
from pipelines.scoring.driver import ScoreRequest
from pipelines.session import Session
from pipelines.storage.location import Location


class _Attempt:
    """One model's night, and how it has gone so far."""

    def __init__(self, night: Night) -> None:
        self.night = night
        self.errors: list[RiskheadsError] = []
        self.result = ModelNightResult(name=night.config.name, to=str(night.request.out), errors=[])
        self._can_score = self._can_retrain = True
        self._labels_are_sound = False

    def check(self, filled_tonight: list[Location]) -> None:
        with self._step():
            self.night.check(filled_tonight)
        if self._can_score:
            with self._step(stops_scoring=False):
                self.night.check_retraining(filled_tonight)
            with self._step(stops_scoring=False, stops_retraining=False):
                self.night.check_labels()
                self._labels_are_sound = True

    def run_import(self) -> None:
        with self._step():
            if self._can_score and (imported := again_if_forgotten(self.night.run_import)):
                self.result = self.result.updated(import_=imported)

    def choose_the_champion(self, unfilled: list[Location]) -> None:
        if self._can_score:
            with self._step():
                self.night.require_fresh(unfilled)
        with self._step(stops_scoring=False, stops_retraining=False):
            if self._can_score and self._labels_are_sound and (judged := self.night.promote_from_the_shadow()):
                self.result = self.result.updated(from_shadow=judged)
        with self._step(stops_scoring=False):
            if self._can_retrain and (retrained := again_if_forgotten(self.night.run_retraining)):
                self.result = self.result.updated(retrain=retrained)

    def jobs(self) -> list[tuple[Version, ScoreRequest]]:
        """What it is about to score."""
        night, jobs = self.night, []
        if self._can_score:
            with self._step():
                version = night.scoring.version()
                jobs = [
                    (version, night.request),
                    *((one, night.scoring.shadow_request(one)) for one in night.shadows(version)),
                ]
        return jobs

    def publish(self, config_file: str | None, made_tonight: set[str]) -> None:
        if not self._can_score:
            return
        with self._step():
            scored = again_if_forgotten(partial(self.night.scoring.publish, config_file, made_tonight))
            self.result = self.result.updated(score=scored, drift=scored.drift)

    def follow_up(self) -> None:
        """Nothing here can hold back a night's scores."""
        if (scored := self.result.score) and scored.published:
            with self._step(stops_scoring=False):
                version = self.night.session.registry.resolve(ModelRef(scored.model_name, scored.model_version))
                self._note(self.night.scoring.hindsight(version))
                for shadow in self.night.shadows(version):
                    self._score_in_the_shadow(shadow, version)
        with self._step(stops_scoring=False):
            if self._labels_are_sound and (monitored := self.night.run_monitor()):
                self.result = self.result.updated(monitor=monitored)
                for fall in monitored.falls:
                    warn(f"the quality of {self.result.name} fell on {fall}")

    def _score_in_the_shadow(self, shadow: Version, beside: Version) -> None:
        with self._step(stops_scoring=False):
            if obstacle := again_if_forgotten(partial(self.night.scoring.score_in_the_shadow, shadow, beside)):
                self._note(obstacle)
            else:
                self.result = self.result.updated(shadows=[*self.result.shadows, shadow.number])

    def _note(self, words: str | None) -> None:
        if words:
            self.result = self.result.updated(notes=[*self.result.notes, words])

    @contextmanager
    def _step(self, stops_scoring: bool = True, stops_retraining: bool = True) -> Iterator[None]:
        """A failure that leaves a champion and data to score with doesn't end this model's night."""
        try:
            yield
        except Exception as error:
            where = self.night.session.log.add_traceback(error)
            failure = explain(error) or RiskheadsError(f"{type(error).__name__}: {error}", where)
            note(f"{self.result.name} failed: {failure}", "red")
            self.errors.append(failure)
            self.result.errors.append(f"{failure.problem} {failure.remedy}".strip())
            if isinstance(failure.result, BlockedByDrift):
                self.result = self.result.updated(drift=failure.result.drift)
            if stops_retraining:
                self._can_retrain = False
            if stops_scoring:
                self._can_score = False


def nightly(
    session: Session,
    config: NightlyConfig,
    folder: Path,
    night: date,
    replace: bool,
    dry_run: bool,
    accept_drift: bool = False,
    config_file: str | None = None,
) -> NightlyResult:
    attempts = [_Attempt(Night(session, model, folder, night, replace, accept_drift)) for model in config.models]
    requests = [attempt.night.request for attempt in attempts]
    outputs = [place for request in requests for place in (request.out, request.alerts) if place]
    if shared := [out for out in outputs if outputs.count(out) > 1]:
        raise UsageError(f"Two results go to {shared[0]}.", "Give each model its own `to`, and its own `alerts`.")
    tracker = session.tracker  # a dead server fails every model, so it ends the night here
    filled = [cache for attempt in attempts for cache in attempt.night.fills]
    for attempt in attempts:
        attempt.check(filled)
    if dry_run:
        return _concluded(_result(night, attempts, dry_run), attempts)

    with tracker.run("nightly", night.isoformat()) as run:
        for attempt in attempts:  # imports come first, since one model may score a cache that another fills
            attempt.run_import()
        unfilled = [cache for attempt in attempts if not attempt.result.import_ for cache in attempt.night.fills]
        for data in dict.fromkeys(request.data for request in requests):
            sharers = [attempt for attempt in attempts if attempt.night.request.data == data]
            _score_together(session, sharers, unfilled, config_file)
        for attempt in attempts:
            attempt.follow_up()
        summary = session.workspace.night(night.isoformat()) / f"summary-{run.id}.html"
        failed = [attempt.result.name for attempt in attempts if not attempt.result.score]
        result = _result(night, attempts, dry_run).updated(run_id=run.id, failed=failed, summary=str(summary))
        page = pages.render("nightly/summary.html", r=result)
        with suppress(OSError):  # on a full disk, the models' own errors say more than this one would
            summary.write(page.encode())
            run.log_text("summary.html", page)
        return _concluded(result, attempts)


def _score_together(session: Session, attempts: list[_Attempt], unfilled: list[Location], config: str | None) -> None:
    for attempt in attempts:
        attempt.choose_the_champion(unfilled)
    made = sharing.read_once(session, [job for attempt in attempts for job in attempt.jobs()])
    for attempt in attempts:
        attempt.publish(config, made)


def _result(night: date, attempts: list[_Attempt], dry_run: bool) -> NightlyResult:
    return NightlyResult(date=night.isoformat(), dry_run=dry_run, models=[attempt.result for attempt in attempts])


def _concluded(result: NightlyResult, attempts: list[_Attempt]) -> NightlyResult:
    """The exit code is that of the first failure."""
    failed = [attempt for attempt in attempts if attempt.errors]
    if not failed:
        return result
    first, names = failed[0].errors[0], ", ".join(attempt.result.name for attempt in failed)
    raise type(first)(
        f"{len(failed)} of {len(attempts)} models had a failure: {names}. {first.problem}", first.remedy, result
    )
