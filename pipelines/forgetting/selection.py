"""Which rows one `forget` means, wherever they turn up."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heads.rows import REASON, Array, ColumnError
from heads.spec import HeadSpec
from pipelines.features.cache.barred import Barred, undated, with_an_id
from pipelines.features.rejects import SOURCE
from pipelines.keys.seen import SeenRows

NO_KEYS = SeenRows.joined([])


@dataclass(frozen=True)
class Selection:
    spec: HeadSpec
    barred: Barred  # the ids, or the day
    sources: list[str]  # whose rejected rows go too
    retired: SeenRows  # the keys and groups of the rows that left the cache
    staying: SeenRows  # those of its other rows that share one, such as a bad night's corrected rows
    night: date | None = None  # that undated rows are as of

    def for_other_data(self) -> "Selection":
        """A person or a file is the same there, but a day or a bad night's keys are not."""
        return Selection(self.spec, Barred(self.barred.ids), self.sources, NO_KEYS, NO_KEYS)

    def on(self, night: date | None) -> "Selection":
        return replace(self, night=night)

    def matches(self, table: pa.Table) -> Array:
        """`table` has our names for its keys. One of alerts has only videos."""
        spec, names, before = self.spec, table.column_names, self.barred.before
        if not {spec.columns.id, spec.columns.group} & set(names):
            return np.zeros(len(table), bool)
        if before and self.night and self.night < before and spec.columns.date not in names:
            return np.ones(len(table), bool)
        found = Barred(self.barred.ids).matches(spec, table)
        if self.sources and {SOURCE, REASON} <= set(names):
            found |= np.asarray(pc.is_in(table[SOURCE], pa.array(self.sources, table[SOURCE].type)))
        has_ids = spec.columns.id in names
        keys = table.select(spec.columns.key(names)) if has_ids else with_an_id(spec, undated(spec, table))
        with suppress(ColumnError):  # a rejected row's date may be unreadable
            found |= Barred(before=before).matches(spec, table)
            found |= self.retired.contains(spec, keys) & ~self.staying.contains(spec, keys)
        return found

    def columns_among(self, names: list[str]) -> list[str]:
        """Those that `matches` reads."""
        columns = self.spec.columns
        return [name for name in names if name in (columns.id, columns.date, columns.group, SOURCE, REASON)]
