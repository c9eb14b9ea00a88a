"""One model's night: import, retrain, promote, score, publish, monitor."""

from dataclasses import replace
from datetime import date
from pathlib import Path

from heads.spec import HeadSpec
from pipelines.base.errors import DataError, UsageError
from pipelines.base.settings import CONFIDENCE
from pipelines.evaluation.held_out import EvaluateRequest
from pipelines.evaluation.published import Published
from pipelines.features.cache.catalog import Cache
from pipelines.features.discovery import discover
from pipelines.features.read_options import ReadOptions, torch_dtype
from pipelines.features.specs import make_spec
from pipelines.importing import driver as importing
from pipelines.importing.results import ImportResult
from pipelines.labels.label_table import LabelTable, labels_so_far
from pipelines.monitoring import driver as monitoring
from pipelines.monitoring.results import MonitorResult
from pipelines.nightly.config import ModelNight, Retrain, today
from pipelines.nightly.judging import Judge
from pipelines.nightly.night_scoring import NightScoring
from pipelines.nightly.outputs import Output, place_on
from pipelines.nightly.results import RetrainResult
from pipelines.promotion.results import ShadowResult
from pipelines.promotion.shadow import shadowed_nights
from pipelines.registry.model_ref import CHAMPION, ModelRef
from pipelines.registry.records import Version
from pipelines.runtime.workers import Workers
from pipelines.scoring import driver as scoring
from pipelines.scoring.worker import ScoreOptions
from pipelines.session import Session
from pipelines.storage.location import Location
from pipelines.training import driver as training
from pipelines.training.request import Start, TrainRequest, check_inputs


def _is_whole(cache: Cache) -> bool:
    return 0 < cache.live().rows == cache.intact().rows


class Night:
    def __init__(
        self, session: Session, config: ModelNight, folder: Path, night: date, may_replace: bool, accept_drift: bool
    ) -> None:
        self.session, self.config = session, config
        self._folder, self._date, self._to = folder, night, Output(config.to, folder)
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
            out=self._to.of(night),
            alerts=Output(config.alerts, folder).of(night) if config.alerts else None,
            options=options,
            workers=Workers.parse(config.workers),
            on_drift=config.on_drift,
            accept_drift=accept_drift,
            keeps_groups=bool(config.labels or config.shadow),
            use=f"night {config.to}",
        )
        self.scoring = NightScoring(session, config, self._to, night, self.request, may_replace)
        must_stay = None if may_replace or config.version else self.request.out
        self._judge = Judge(
            session, config.name, must_stay, config.retrain.confidence if config.retrain else CONFIDENCE
        )
        self._standings: list[ShadowResult] = []

    def _at(self, path: str) -> Location:
        return place_on(self._date, path, self._folder)

    def _at_if_given(self, path: str | None) -> Location | None:
        return self._at(path) if path else None

    def _publisher(self) -> Version | None:
        """None until there is a champion."""
        return self.scoring.version() if self.config.version else self.session.registry.champion(self.config.name)

    def _spec(self) -> HeadSpec:
        """Of the head to import for and to train. What the config leaves open comes from the champion."""
        config = self.config
        options = config.retrain.head if config.retrain else {}
        if config.retrain and not self._publisher():
            if not config.head:
                raise UsageError(
                    f"{config.name} has no champion yet to tell which head it is.", "Add `head:` to its entry."
                )
            return make_spec(config.head, options)
        champion = self.session.registry.download(self.scoring.version()).model.spec
        if config.head not in (None, champion.kind):
            raise UsageError(
                f"The champion of {config.name} is a {champion.kind} head, not {config.head}.", "Correct `head:`."
            )
        return make_spec(champion.kind, champion.inherited(options))

    def _read_as_the_champion(self) -> ReadOptions:
        champion = self._publisher()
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
            rejects_folder=self.scoring.folder.root,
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
        champion = self._publisher() if may_be_new else self.scoring.version()
        if champion:
            self.scoring.require_replaceable(champion)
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

    def check_labels(self) -> None:
        if self.config.labels:
            labels_so_far(self._at(self.config.labels), self._spec(), self._read)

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
            records = self.scoring.folder.root
            earlier = [info for name, info in records.files().items() if name.startswith("rejected-import-")]
            if latest := max(earlier, key=lambda info: info.mtime_ns, default=None):
                return result.updated(rejected=str(records / latest.base_name))
        return result

    def run_retraining(self) -> RetrainResult | None:
        if not (retrain := self.config.retrain):
            return None
        if not (request := self._train_request()):
            return RetrainResult(model_version=None, promoted=False, verdict="A past night is not retrained.")
        number = training.train(self.session, request).model_version
        challenger = self.session.registry.resolve(ModelRef(self.config.name, number))
        gate = EvaluateRequest(
            data=self._at_if_given(retrain.promote_on) or request.data,
            labels=request.labels,
            options=ScoreOptions(self.config.precision, read=self._read),
            workers=self.request.workers,
        )
        return self._judge.at_the_gate(challenger, gate, self._shadowed_before() if self._shadows_count else None)

    @property
    def _shadows_count(self) -> bool:
        return bool(self.config.shadow and self.config.labels and not self.config.version)

    def _shadowed_before(self) -> list[int]:
        champion = self.session.registry.champion(self.config.name)
        earlier = [night for night in self._to.published() if night.date < self._date]
        return list(shadowed_nights(self.session.workspace, earlier, champion)) if champion else []

    def _published(self) -> Published | None:
        nights = self._to.published()
        return Published(self.session, nights, self._at_if_given(self.config.labels), self._read) if nights else None

    def promote_from_the_shadow(self) -> RetrainResult | None:
        if not (self._shadows_count and self._date >= today() and (nights := self._published())):
            return None
        standings = self._judge.standings(nights)
        result = self._judge.from_the_shadow(nights, standings)
        self._standings = [] if result and result.promoted else standings
        return result

    def shadows(self, beside: Version) -> list[Version]:
        if not self.config.shadow:
            return []
        last_night = [number for folder in self.scoring.earlier_folders()[-1:] for number in folder.shadows()]
        return self._judge.tonights_shadows(beside, last_night, self._standings)

    def run_monitor(self) -> MonitorResult | None:
        if not (self.config.labels and (nights := self._published())):
            return None
        return monitoring.monitor(nights, self._to.root, self._judge.confidence, due=self._date)
