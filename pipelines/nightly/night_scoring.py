"""A night's scores: the published ones, those in their shadow, and the record that later nights compare with."""

import shutil
from dataclasses import replace
from datetime import date
from functools import partial

from pipelines.base.errors import UsageError
from pipelines.base.progress import note
from pipelines.drift.recent import RecentNights
from pipelines.features.discovery import discover
from pipelines.nightly.config import ModelNight, today
from pipelines.nightly.outputs import Output
from pipelines.promotion import gate
from pipelines.promotion.history import withdrawn_twin
from pipelines.registry.model_ref import ModelRef
from pipelines.registry.records import Version
from pipelines.scoring import driver as scoring
from pipelines.scoring import output, sharing
from pipelines.scoring.at_night import AtNight
from pipelines.scoring.driver import ScoreRequest
from pipelines.scoring.nights import NightFolder
from pipelines.scoring.output import Provenance
from pipelines.scoring.results import ScoreResult
from pipelines.session import Session


class _Withdrawn(Exception):
    """A rollback took the champion away while it was scoring."""


class NightScoring:
    def __init__(
        self, session: Session, config: ModelNight, to: Output, night: date, request: ScoreRequest, may_replace: bool
    ) -> None:
        self._session, self._config, self._to, self._date = session, config, to, night
        self._request, self._may_replace = request, may_replace

    @property
    def folder(self) -> NightFolder:
        return NightFolder.of(self._session.workspace, self._date, self._config.name, self._request.out)

    def earlier_folders(self) -> list[NightFolder]:
        return self._to.folders_before(self._date, self._session.workspace, self._config.name)

    def version(self) -> Version:
        """The one that publishes."""
        name, pinned = self._config.name, self._config.version
        return self._session.registry.resolve(ModelRef(name, pinned) if pinned else ModelRef.parse(name))

    def publish(self, config_file: str | None, made_tonight: set[str]) -> ScoreResult:
        request = self._request
        sequence = output.sequence_number(self._session.workspace, request.out, request.alerts)
        version = self.version()
        self.require_replaceable(version)
        past = [night for folder in self.earlier_folders() if (night := folder.as_past())]
        later = self._to.folders_after(self._date, self._session.workspace, self._config.name)
        later_origins = frozenset[str]().union(*(folder.origins() for folder in later))
        request = replace(
            request,
            night=AtNight(self.folder, RecentNights(self._date, past), later_origins, config_file),
            made_tonight=made_tonight,
            before_replacing=partial(self._before_replacing, version),
        )
        try:
            return scoring.score(self._session, version, request, sequence)
        except _Withdrawn:
            note(f"{version} was rolled back meanwhile; scoring again with the champion")
            return self.publish(config_file, made_tonight)

    def shadow_request(self, version: Version) -> ScoreRequest:
        options, use = replace(self._request.options, keep=(), summary=False), f"shadow {self._config.to}"
        return replace(self._request, out=self.folder.shadow(version.number), alerts=None, options=options, use=use)

    def score_in_the_shadow(self, version: Version, beside: Version) -> str | None:
        """Or say why it can't."""
        registry = self._session.registry
        if mismatch := gate.mismatch(registry.download(version), registry.download(beside), forced=False):
            return f"{version} did not score in the shadow: {mismatch}."
        sharing.score_aside(self._session, version, self.shadow_request(version))
        return None

    def hindsight(self, version: Version) -> str | None:
        """A model that has seen the future does better than it could have that night."""
        if self._date >= today():
            return None
        latest, start = version.summary.latest_row, f"{version} scored the night of {self._date}, but"
        if latest and latest >= self._date.isoformat():
            which = "that night's rows" if latest == self._date.isoformat() else f"later rows, up to {latest}"
            return f"{start} was trained on {which}. `version` pins an earlier model."
        if not latest and version.created and version.created > self._date:
            return f"{start} was made on {version.created}, and may have been trained on later rows."
        return None

    def require_replaceable(self, version: Version) -> None:
        earlier = output.published_by(self._request.out)
        if earlier and not earlier.is_by(version) and not self._may_replace:
            raise UsageError(
                f"{self._request.out} was published by {earlier.model_name}/{earlier.model_version}, "
                f"and the {'pinned version' if self._config.version else 'champion'} is now {version}.",
                "Pass --replace to score the night again; the old scores are kept in the workspace.",
            )

    def _before_replacing(self, version: Version, earlier: Provenance | None) -> None:
        """Looks again at the last moment, since another run may have come and gone while this one scored."""
        if self.version().number != version.number and withdrawn_twin(self._session.registry, version):
            raise _Withdrawn
        if earlier and self._must_keep(earlier, version):
            name = f"replaced-{earlier.model_name}-v{earlier.model_version}-{earlier.data:.8}.parquet"
            published = output.SCORES.file_in(self._request.out)
            with published.local_copy() as original, (self.folder.root / name).staged() as copy:
                shutil.copyfile(original, copy)

    def _must_keep(self, earlier: Provenance, version: Version) -> bool:
        """Another model's scores; or a past night's, whose input has since changed."""
        if not earlier.is_by(version):
            return True
        return self._date < today() and earlier.data != discover([self._request.data]).digest
