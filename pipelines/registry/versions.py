"""The MLflow model registry: versions, aliases, and the record of each move of `@champion`."""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import lru_cache
from typing import Any

from heads.spec import HeadSpec
from pipelines.base.errors import DataError, UsageError, did_you_mean
from pipelines.keys.seen import SeenRows
from pipelines.registry.bundle import Bundle
from pipelines.registry.mlflow_store import Store, UsesStore, explained, unless
from pipelines.registry.model_files import ModelFiles, upload
from pipelines.registry.model_ref import CHALLENGER, CHAMPION, NAME, ModelRef
from pipelines.registry.records import Evidence, Move, Version, VersionSummary
from pipelines.registry.tracking import Run

IDENTITY_TAG = "riskheads.identity"
REQUEST_TAG = "riskheads.request"  # the last request that this version answered
SUMMARY_TAG = "riskheads.summary"
MOVE_TAG = "riskheads.move."


def _version(entry: Any) -> Version:
    summary = VersionSummary.model_validate(json.loads(entry.tags.get(SUMMARY_TAG, "{}")))
    return Version(
        entry.name, int(entry.version), entry.run_id, summary, date.fromtimestamp(entry.creation_timestamp / 1000)
    )


def _all_pages(search: Callable[..., Any], *query: str) -> Iterator[Any]:
    page = search(*query)
    yield from page
    while page.token:
        page = search(*query, page_token=page.token)
        yield from page


class Registry(UsesStore):
    def __init__(self, store: Store) -> None:
        super().__init__(store)
        # Versions never change, and a night asks for the same champion and challengers at several steps.
        self._download = lru_cache(maxsize=3)(self._fetch)
        self._seen_rows = lru_cache(maxsize=3)(self._fetch_seen)

    @explained
    def names(self) -> list[str]:
        """Other teams may share the registry, under names that we could not have given."""
        found = (model.name for model in _all_pages(self._client.search_registered_models))
        return sorted(name for name in found if re.fullmatch(NAME, name))

    @explained
    def _model(self, name: str) -> Any:
        with unless("RESOURCE_DOES_NOT_EXIST"):
            return self._client.get_registered_model(name)
        return None

    def require(self, name: str) -> None:
        if not self._model(name):
            near = did_you_mean(name, self.names())
            hint = near or f"{self._store.uri} has none: check --workspace, or train one."
            raise UsageError(f"There is no model called {name}.", hint)

    def aliases(self, name: str) -> dict[str, int]:
        model = self._model(name)
        return {alias: int(number) for alias, number in model.aliases.items()} if model else {}

    @explained
    def versions(self, name: str) -> list[Version]:
        """`name` is safe in a filter: ModelRef admits no quote."""
        found = _all_pages(self._client.search_model_versions, f"name = '{name}'")
        return sorted(map(_version, found), key=lambda version: version.number)

    @explained
    def resolve(self, ref: ModelRef) -> Version:
        self.require(ref.name)
        aliases = self.aliases(ref.name)
        if number := ref.version or aliases.get(ref.alias or ""):
            with unless("RESOURCE_DOES_NOT_EXIST"):
                return _version(self._client.get_model_version(ref.name, str(number)))
        versions = self.versions(ref.name)
        if ref.alias == "latest" and versions:
            return versions[-1]
        if ref.alias == CHAMPION:
            raise UsageError(
                f"{ref.name} has no champion yet.",
                f"Run `riskheads promote {ref.name} --on DATA`, or name a version, such as {ref.name}@{CHALLENGER}.",
            )
        known = [*(f"{ref.name}@{alias}" for alias in aliases), *map(str, versions[-10:])]
        raise UsageError(f"There is no {ref}.", f"There are: {', '.join(known)}.")

    @explained
    def download(self, version: Version) -> Bundle:
        """Reads data files only: no code from the registry runs."""
        if not version.summary.head:
            raise UsageError(f"{version} was not made by riskheads.", "Adopt its weights with `riskheads register`.")
        return self._download(version.name, version.number)

    def readable(self, version: Version) -> Bundle | None:
        """None if its files are gone or damaged, or were never ours."""
        with suppress(DataError, UsageError):
            return self.download(version)
        return None

    @explained
    def seen_rows(self, version: Version) -> SeenRows:
        return self._seen_rows(version.name, version.number)

    def seen_rows_if_any(self, version: Version) -> SeenRows:
        """Empty if its files are gone or damaged, or were never ours."""
        with suppress(DataError):
            if version.summary.head:
                return self.seen_rows(version)
        return SeenRows.joined([])

    def _fetch(self, name: str, number: int) -> Bundle:
        bundle = ModelFiles(self._store, name, number).bundle()
        backbone = bundle.model.backbone or self.champions_backbone(name, before=number)
        return replace(bundle, model=replace(bundle.model, backbone=backbone))

    def _fetch_seen(self, name: str, number: int) -> SeenRows:
        return ModelFiles(self._store, name, number).seen_rows()

    def champions_spec(self, name: str, kind: str) -> HeadSpec | None:
        """For a new version to take settings from. None unless there is a readable champion of that kind of head."""
        champion = self.champion(name)
        bundle = self.readable(champion) if champion else None
        return bundle.model.spec if bundle and bundle.model.spec.kind == kind else None

    def champions_backbone(self, name: str, before: int | None = None) -> str | None:
        """The tag of the latest champion that has one. A later version without a tag takes that."""
        champions = [move.to for move in self.moves(name)]
        if current := self.aliases(name).get(CHAMPION):
            champions.append(current)
        earlier = [number for number in champions if before is None or number < before]
        if not earlier:
            return None
        backbones = {version.number: version.summary.backbone for version in self.versions(name)}
        return next((backbones[number] for number in reversed(earlier) if backbones.get(number)), None)

    @explained
    def find(self, name: str, identity: str) -> Version | None:
        """The version that was made from the same things, if its files are still sound."""
        for tag in (IDENTITY_TAG, REQUEST_TAG):
            found = self._client.search_model_versions(f"name = '{name}' and tags.`{tag}` = '{identity}'")
            for version in map(_version, found):
                with suppress(DataError):
                    self.download(version)
                    self.seen_rows(version)
                    return version
        return None

    @explained
    def also_known_as(self, version: Version, identity: str) -> None:
        self._client.set_model_version_tag(version.name, str(version.number), REQUEST_TAG, identity)

    @explained
    def add(
        self, name: str, bundle: Bundle, seen: SeenRows, run: Run, identity: str, summary: VersionSummary
    ) -> Version:
        uploaded = upload(self._store, run, bundle, seen)
        with unless("RESOURCE_ALREADY_EXISTS"):
            self._client.create_registered_model(name)
        summary = summary.updated(head=bundle.model.spec.kind, backbone=bundle.model.backbone)
        tags = uploaded.tags | {IDENTITY_TAG: identity, SUMMARY_TAG: json.dumps(summary.to_dict())}
        return _version(self._client.create_model_version(name, uploaded.source, run.id, tags))

    @explained
    def record_metrics(self, version: Version, metrics: dict[str, float | None]) -> None:
        summary = version.summary.updated(metrics=metrics)
        self._client.set_model_version_tag(
            version.name, str(version.number), SUMMARY_TAG, json.dumps(summary.to_dict())
        )

    @explained
    def point(self, alias: str, version: Version) -> None:
        self._client.set_registered_model_alias(version.name, alias, str(version.number))

    def moves(self, name: str) -> list[Move]:
        """Oldest first. A last move that was recorded but never made is left out."""
        model = self._model(name)
        tags = sorted(model.tags.items()) if model else []
        moves = [Move.model_validate(json.loads(text)) for key, text in tags if key.startswith(MOVE_TAG)]
        champion = self.aliases(name).get(CHAMPION)
        if moves and moves[-1].to != champion and moves[-1].from_ == champion:
            moves.pop()
        return moves

    def champion(self, name: str) -> Version | None:
        return self.resolve(ModelRef(name, alias=CHAMPION)) if CHAMPION in self.aliases(name) else None

    @explained
    def move_champion(self, version: Version, kind: str, evidence: Evidence) -> None:
        """Aliases keep no history, so the move is recorded first: no champion is ever without its evidence."""
        before = self.aliases(version.name).get(CHAMPION)
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        move = Move(kind=kind, from_=before, to=version.number, time=when, evidence=evidence)
        key = f"{MOVE_TAG}{len(self.moves(version.name)):06d}"
        self._client.set_registered_model_tag(version.name, key, json.dumps(move.to_dict()))
        self.point(CHAMPION, version)
