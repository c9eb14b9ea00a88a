"""Which rows one `forget` means, wherever they turn up."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from heads.rows import Array, ColumnError
from heads.spec import HeadSpec
from pipelines.features.cache.barred import Barred, undated, with_an_id
from pipelines.keys.seen import SeenRows


@dataclass(frozen=True)
class Selection:
    spec: HeadSpec
    barred: Barred
    retired: SeenRows  # the keys and groups of the rows that left the cache
    staying: SeenRows  # those of its rows that share one, such as a bad night's corrected rows

    def by_id_alone(self) -> "Selection":
        """For rows that may be from another cache. A person is the same there, but a bad night is not."""
        nothing = SeenRows.joined([])
        return Selection(self.spec, Barred(self.barred.ids), nothing, nothing)

    def matches(self, table: pa.Table) -> Array:
        """`table` has our names for its keys. One of alerts has only videos."""
        spec, names = self.spec, table.column_names
        found = np.zeros(len(table), bool)
        if not {spec.columns.id, spec.columns.group} & set(names):
            return found
        found |= Barred(self.barred.ids).matches(spec, table)
        keys = (
            table.select(spec.columns.key(names))
            if spec.columns.id in names
            else with_an_id(spec, undated(spec, table))
        )
        with suppress(ColumnError):  # a rejected row's date may be unreadable
            found |= Barred(before=self.barred.before).matches(spec, table)
            found |= self.retired.contains(spec, keys) & ~self.staying.contains(spec, keys)
        return found
