"""One model's night: import, retrain, promote, score, publish."""

import shutil
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path

from heads.spec import HeadSpec
from pipelines.base.digest import digest
from pipelines.base.errors import DataError, PromotionRefused, UsageError
from pipelines.base.progress import note
from pipelines.evaluation.held_out import EvaluateRequest
from pipelines.features.cache.catalog import Cache
from pipelines.features.discovery import discover
from pipelines.features.read_options import ReadOptions, torch_dtype
from pipelines.features.specs import make_spec
from pipelines.importing import driver as importing
from pipelines.importing.results import ImportResult
from pipelines.labels.label_table import LabelTable
from pipelines.nightly.config import DATE_FIELD, ModelNight, Retrain, today
from pipelines.nightly.results import RetrainResult
from pipelines.promotion import driver as promoting
from pipelines.promotion.history import is_suspended, withdrawn_twin
from pipelines.registry.model_ref import CHAMPION, ModelRef
from pipelines.registry.records import Version
from pipelines.runtime.workers import Workers
from pipelines.scoring import driver as scoring
from pipelines.scoring import output
from pipelines.scoring.output import Provenance
from pipelines.scoring.results import ScoreResult
from pipelines.scoring.worker import ScoreOptions
from pipelines.session import Session
from pipelines.storage.location import Location
from pipelines.training import driver as training
from pipelines.training.request import Start, TrainRequest, check_inputs


class _Withdrawn(Exception):
    """A rollback took the champion away while it was scoring."""


def _is_another_models(published: Provenance, version: Version) -> bool:
    return (published.model_name, published.model_version) != (version.name, version.number)


def _is_whole(cache: Cache) -> bool:
    return 0 < cache.live().rows == cache.intact().rows


class Night:
    def __init__(
        self, session: Session, config: ModelNight, folder: Path, night: date, may_replace: bool, accept_drift: bool
    ) -> None:
        self.session, self.config = session, config
        self._folder, self._date, self._may_replace = folder, night, may_replace
        self._read = ReadOptions.parse(
            config.columns, config.shape, config.backbone, config.max_rejects, config.timezone
        ).for_videos(config.window, config.stride, config.fps)
        self._dtype = torch_dtype(config.dtype)
        self._sources = [self._at(path) for path in config.sources]
        self._cache = self._at_if_given(config.cache)
        self._retrain = config.retrain if night >= today() else None
        options = ScoreOptions(config.precision, config.keep, config.summary, self._read)
        self.request = scoring.ScoreRequest(
            data=self._at(config.data or config.cache or ""),
            out=self._partition_of(config.to),
            alerts=self._partition_of(config.alerts) if config.alerts else None,
            options=options,
            workers=Workers.parse(config.workers),
            on_drift=config.on_drift,
            accept_drift=accept_drift,
            use=f"night {config.to}",
        )

    def _at(self, path: str) -> Location:
        return Location.of(path.replace(DATE_FIELD, self._date.isoformat()), self._folder)

    def _partition_of(self, path: str) -> Location:
        place, partition = self._at(path), f"date={self._date}"
        return place if place.name == partition else place / partition

    def _at_if_given(self, path: str | None) -> Location | None:
        return self._at(path) if path else None

    def _champion(self) -> Version:
        return self.session.registry.resolve(ModelRef.parse(self.config.name))

    def _spec(self) -> HeadSpec:
        """Of the head to import for and to train. What the config leaves open comes from the champion."""
        config = self.config
        options = config.retrain.head if config.retrain else {}
        if config.retrain and not self.session.registry.champion(config.name):
            if not config.head:
                raise UsageError(
                    f"{config.name} has no champion yet to tell which head it is.", "Add `head:` to its entry."
                )
            return make_spec(config.head, options)
        champion = self.session.registry.download(self._champion()).model.spec
        if config.head not in (None, champion.kind):
            raise UsageError(
                f"The champion of {config.name} is a {champion.kind} head, not {config.head}.", "Correct `head:`."
            )
        return make_spec(champion.kind, champion.inherited(options))

    def _read_as_the_champion(self) -> ReadOptions:
        champion = self.session.registry.champion(self.config.name)
        return self._read.following(self.session.registry.download(champion).model.spec) if champion else self._read

    def _import_request(self) -> importing.ImportRequest | None:
        if not (self._sources and self._cache):
            return None
        return importing.ImportRequest(
            spec=self._spec(),
            sources=self._sources,
            to=self._cache,
            read=self._read_as_the_champion(),
            dtype=self._dtype,
            workers=self.request.workers,
            on_overwrite=self.config.on_overwrite,
            rejects_folder=self._records,
        )

    def _train_request(self) -> TrainRequest | None:
        if not (retrain := self._retrain):
            return None
        start = self._start(retrain)
        spec = self._spec()
        return TrainRequest(
            name=self.config.name,
            spec=start.spec_for(spec.kind, retrain.head) if start else spec,
            settings=retrain.train,
            data=self._at_if_given(retrain.data) or self._cache or self.request.data,
            val=self._at_if_given(retrain.val),
            labels=self._at_if_given(retrain.labels),
            workers=Workers.parse(retrain.workers),
            read=self._read_as_the_champion(),
            tried=retrain.try_,
            start=start,
            only_with_new_rows=True,
        )

    def _start(self, retrain: Retrain) -> Start | None:
        """A first model has no champion to start from, and starts afresh."""
        registry = self.session.registry
        if retrain.init in (True, CHAMPION):
            version = registry.champion(self.config.name)
        else:
            version = registry.resolve(ModelRef.parse(str(retrain.init))) if retrain.init else None
        return Start.of(self.session, version) if version else None

    def check(self, filled_tonight: list[Location]) -> None:
        """All that can be checked before any work. Writes nothing."""
        session, config = self.session, self.config

        def exists_yet(location: Location) -> bool:
            """Tonight's import may yet make a cache, give it its first rows, or repair it."""
            return all(_is_whole(Cache(cache)) for cache in filled_tonight if location.contains(cache))

        scoring.check_places(session, self.request)
        may_be_new = self._retrain or (config.retrain and config.head)
        champion = session.registry.champion(config.name) if may_be_new else self._champion()
        if champion:
            self._require_replaceable(champion)
        elif not self._retrain:
            raise UsageError(
                f"{config.name} has no champion, and a past night is never retrained.",
                "Run today's night first, or train and promote a model.",
            )
        if request := self._import_request():
            session.require_lasting(request.to, "cache")
            importing.plan_import(request)
        if exists_yet(self.request.data):
            data = discover([self.request.data])
            if champion:
                scoring.check_request(session.registry.download(champion), data, self.request)

    def check_retraining(self, filled_tonight: list[Location]) -> None:
        if not (request := self._train_request()) or not self._retrain:
            return
        if request.labels:
            LabelTable(request.labels, request.spec, self._read, request.split_columns)
        gate = self._at_if_given(self._retrain.promote_on)
        for location in filter(None, (request.data, request.val, gate)):
            if not any(location.contains(cache) for cache in filled_tonight):
                check_inputs(replace(request, data=location, val=None, labels=None))

    @property
    def fills(self) -> list[Location]:
        return [self._cache] if self._sources and self._cache else []

    def require_fresh(self, unfilled: list[Location]) -> None:
        """Yesterday's rows must not be published as tonight's."""
        if stale := [cache for cache in unfilled if self.request.data.contains(cache)]:
            raise DataError(f"Tonight's import into {stale[0]} failed, so {self.config.name} was not scored.")

    def run_import(self) -> ImportResult | None:
        if not (request := self._import_request()):
            return None
        result = importing.import_sources(self.session, request)
        if not result.rows_in:  # an earlier run of this night may have been killed just after its commit
            earlier = [info for name, info in self._records.files().items() if name.startswith("rejected-import-")]
            if latest := max(earlier, key=lambda info: info.mtime_ns, default=None):
                return result.updated(rejected=str(self._records / latest.base_name))
        return result

    def run_retraining(self) -> RetrainResult | None:
        if not (retrain := self.config.retrain):
            return None
        if not (request := self._train_request()):
            return RetrainResult(model_version=None, promoted=False, verdict="A past night is not retrained.")
        number = training.train(self.session, request).model_version
        challenger = self.session.registry.resolve(ModelRef(self.config.name, number))
        if reason := self._reason_not_to_judge(challenger):
            return RetrainResult(model_version=number, promoted=False, verdict=reason)
        gate = EvaluateRequest(
            data=self._at_if_given(retrain.promote_on) or request.data,
            labels=request.labels,
            options=ScoreOptions(self.config.precision, read=self._read),
            workers=self.request.workers,
        )
        try:
            result = promoting.promote(self.session, challenger, gate, retrain.confidence)
        except PromotionRefused as refusal:
            return RetrainResult(
                model_version=number, promoted=False, verdict=f"{refusal.problem} {refusal.remedy}".strip()
            )
        return RetrainResult(model_version=number, promoted=result.promoted, verdict=result.verdict)

    def _reason_not_to_judge(self, challenger: Version) -> str | None:
        if is_suspended(self.session.registry.moves(challenger.name)):
            return f"{challenger} was trained but not judged: promotion is off since a rollback."
        if withdrawn := withdrawn_twin(self.session.registry, challenger):
            return f"{withdrawn} was withdrawn by a rollback, so only `promote` by hand brings its weights back."
        # A new champion could not publish this night, and every retry would fail on that.
        earlier = output.published_by(self.request.out)
        if earlier and _is_another_models(earlier, challenger) and not self._may_replace:
            return f"{challenger} is not judged until the next night or --replace: tonight is published already."
        return None

    def run_scoring(self) -> ScoreResult:
        sequence = output.sequence_number(self.session.workspace, self.request.out, self.request.alerts)
        champion = self._champion()
        self._require_replaceable(champion)
        before_replacing = partial(self._before_replacing, champion)
        request = replace(self.request, rejects_folder=self._records, before_replacing=before_replacing)
        try:
            result = scoring.score(self.session, champion, request, sequence)
        except _Withdrawn:
            note(f"{champion} was rolled back meanwhile; scoring again with the champion")
            return self.run_scoring()
        if result.published:
            (self._records / "published.json").write_json(result.to_dict())
        return result

    def _before_replacing(self, champion: Version, earlier: Provenance | None) -> None:
        """Looks again at the last moment, since another run may have come and gone while this one scored."""
        if self._champion().number != champion.number and withdrawn_twin(self.session.registry, champion):
            raise _Withdrawn
        if earlier and self._must_keep(earlier, champion):
            kept = self._records / f"replaced-{earlier.model_name}-v{earlier.model_version}-{earlier.data:.8}.parquet"
            with output.SCORES.file_in(self.request.out).local_copy() as original, kept.staged() as copy:
                shutil.copyfile(original, copy)

    def _must_keep(self, earlier: Provenance, champion: Version) -> bool:
        """Another model's scores; or a past night's, whose input has since changed."""
        if _is_another_models(earlier, champion):
            return True
        return self._date < today() and earlier.data != discover([self.request.data]).digest

    def _require_replaceable(self, champion: Version) -> None:
        earlier = output.published_by(self.request.out)
        if earlier and _is_another_models(earlier, champion) and not self._may_replace:
            raise UsageError(
                f"{self.request.out} was published by {earlier.model_name}/{earlier.model_version}, "
                f"and the champion is now {champion}.",
                "Pass --replace to score the night again; the old scores are kept in the workspace.",
            )

    @property
    def _records(self) -> Location:
        """Kept for good. One model may publish to several places in a night."""
        night = self.session.workspace.night(self._date.isoformat())
        return night / f"{self.config.name}-{digest(str(self.request.out))[:8]}"
