"""A published night against the labels that have come, from its scores alone."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter

from heads.checksums import checksum, encode_record
from heads.rows import Array
from heads.spec import HeadSpec
from pipelines.base.digest import digest
from pipelines.features.read_options import ReadOptions
from pipelines.features.rejects import enforce_reject_limit
from pipelines.keys.repeats import key_hashes
from pipelines.keys.row_keys import days_of
from pipelines.labels.label_table import LabelTable, labels_so_far
from pipelines.labels.labelled import Labelled, label_rows
from pipelines.registry.model_ref import ModelRef
from pipelines.registry.records import Version, VersionSummary
from pipelines.scoring.nights import PublishedNight
from pipelines.session import Session
from pipelines.storage.location import Location
from pipelines.storage.records import read_derived
from pipelines.storage.shard import read_errors

T = TypeVar("T")
FORMAT_VERSION = 1


def read_scores(spec: HeadSpec, file: Location) -> pa.Table:
    """With what a row's labels need of its inputs, as far as its scores tell."""
    with read_errors(file), file.open() as content:
        parquet = pq.ParquetFile(content, page_checksum_verification=True)
        scores = parquet.read([name for name in parquet.schema_arrow.names if name != spec.task.summary_output])
    for name, values in (spec.inputs.from_scores(scores) if len(scores) else {}).items():
        scores = scores.drop_columns([name] if name in scores.column_names else []).append_column(name, values)
    return scores.replace_schema_metadata()


class Published:
    """One output's nights, with their labels. What is worked out from them is kept until they change."""

    def __init__(
        self, session: Session, nights: list[PublishedNight], labels: Location | None, read: ReadOptions
    ) -> None:
        self.session, self.nights, self._read = session, nights, read
        session.registry.require(nights[-1].provenance.model_name)
        self._versions = lru_cache(session.registry.versions)
        self.version = self.version_of(nights[-1])
        self.spec = self._spec_of(self.version)
        read.check(self.spec)
        self.labels = labels_so_far(labels, self.spec, read) if labels else None
        self._labels_digests: dict[PublishedNight, str] = {}
        self._latest: LabelledNight | None = None

    def version_of(self, night: PublishedNight) -> Version:
        """One that has been deleted is known by its name and number alone."""
        name, number = night.provenance.model_name, night.provenance.model_version
        deleted = Version(name, number, None, VersionSummary())
        return next((version for version in self._versions(name) if version.number == number), deleted)

    def _spec_of(self, version: Version) -> HeadSpec:
        """The champions of a name have the same classes, so one whose files are gone can borrow them."""
        registry = self.session.registry
        bundle = registry.readable(version) or registry.download(registry.resolve(ModelRef.parse(version.name)))
        return bundle.model.spec

    def opened(self, night: PublishedNight) -> "LabelledNight":
        """Only the latest is held."""
        if not self._latest or self._latest.night != night:
            spec = self._spec_of(self.version_of(night))
            self._latest = LabelledNight(self.session, night, spec, self.labels, self._read.max_rejects)
        return self._latest

    def labels_digest(self, night: PublishedNight) -> str:
        """Changes just when the labels of this night's rows do. Empty if none has one."""
        if not (labels := self.labels):
            return ""
        if night not in self._labels_digests:
            days = self.remembered(night, "days", list[str], [], lambda: self.opened(night).days())
            on_its_days = [labels.digest_on(days), self._read.settings()]
            found = self.remembered(night, "labels", str, on_its_days, lambda: self.opened(night).labels_digest())
            self._labels_digests[night] = found
        return self._labels_digests[night]

    def remembered(self, night: PublishedNight, what: str, kind: type[T], inputs: object, work: Callable[[], T]) -> T:
        """`work`, unless it was done on this night's scores with the same `inputs`."""
        file = self.session.workspace.monitored(night.provenance.model_name) / f"{digest(night.file, what)}.json"
        key, adapter = digest(night.fingerprint, inputs), TypeAdapter(kind)
        if (stored := read_derived(file, FORMAT_VERSION)) and stored["key"] == key:
            return adapter.validate_python(stored["value"])
        value = work()
        file.write(encode_record({"key": key, "value": adapter.dump_python(value, exclude_unset=True)}, FORMAT_VERSION))
        return value


class LabelledNight:
    def __init__(
        self, session: Session, night: PublishedNight, spec: HeadSpec, labels: LabelTable | None, max_rejects: float
    ) -> None:
        self.night, self.spec = night, spec
        self._session, self._labels, self._max_rejects = session, labels, max_rejects
        self.scores = read_scores(spec, night.file)

    @cached_property
    def _inputs(self) -> pa.Table:
        """Without the scores, some of which are named as labels are. Undated rows are as of their night."""
        columns, scores = self.spec.columns, self.scores
        timeline = (columns.timeline.time, columns.timeline.mask) if columns.timeline else ()
        inputs = scores.select([*columns.key_and_group(scores.column_names), *set(timeline) & set(scores.column_names)])
        if self._labels and self._labels.is_dated and columns.date not in inputs.column_names:
            return inputs.append_column(columns.date, pa.repeat(self.night.date, len(inputs)))
        return inputs

    def days(self) -> list[str]:
        days = days_of(self.spec, self.scores)
        return [str(self.night.date)] if days is None else [str(day) for day in days.unique()]

    @cached_property
    def labelled(self) -> Labelled | None:
        if not (self._labels and len(self.scores)):
            return None
        file = self.night.file
        labelled = label_rows(self.spec, [(str(file), self._inputs)], self._labels, may_match_none=True)
        if len(labelled.rejected):
            listed, of_labelled = self._session.workspace.rejected(digest("monitor", file)), [labelled.labelled_rows]
            enforce_reject_limit(labelled.rejected, labelled.rows_in, self._max_rejects, listed, file, of_labelled)
        return labelled if len(labelled.positions) else None

    def labels_digest(self) -> str:
        if not (labelled := self.labelled):
            return ""
        arrays = [labelled.positions, *labelled.targets.arrays.values(), *labelled.targets.frames.values()]
        return digest([checksum(np.ascontiguousarray(values).data) for values in arrays])

    def seen_by(self, version: Version) -> Array:
        return self._session.registry.seen_rows_if_any(version).contains(self.spec, self._inputs)

    def not_in(self, other: PublishedNight) -> Array:
        """Which of its rows have a key that the other night lacks."""
        with read_errors(other.file), other.file.open() as content:
            parquet = pq.ParquetFile(content)
            theirs = parquet.read(self.spec.columns.key(parquet.schema_arrow.names))
        return ~np.isin(key_hashes(self.spec, self.scores), key_hashes(self.spec, theirs))
