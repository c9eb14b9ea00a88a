"""The table of ids to forget, read as a label table is."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from heads.rows.sequences import column_of, is_missing
from heads.spec import HeadSpec
from pipelines.base.errors import DataError
from pipelines.features.cache.barred import NO_ROW, with_an_id
from pipelines.features.read_options import ReadOptions
from pipelines.features.specs import column_errors
from pipelines.keys.ids import canonical, concat_unlike, is_number, require_whole, without_padding
from pipelines.keys.seen import SeenRows
from pipelines.labels.label_files import LabelFiles
from pipelines.storage.location import Location


class _IdFiles(LabelFiles):
    fewest_columns = 1

    def __init__(self, place: Location, spec: HeadSpec, options: ReadOptions, names: list[str]) -> None:
        super().__init__(place, spec, options)
        self._known = names

    def _is_header(self, names: dict[str, str]) -> bool:
        return bool(names)

    def no_header(self, file: Location, found: Sequence[str]) -> DataError:
        return DataError(
            f"{file} needs a column called {' or '.join(self._known)}; it has {len(found)} with other names.",
            f"Put that name above the ids, or give yours with --column {self._known[0]}=NAME.",
        )


class IdTable:
    """Of clips if it names any, and else of videos. Windows share their frames, and go only by the video."""

    def __init__(self, file: Location, spec: HeadSpec, options: ReadOptions) -> None:
        self._file, self._spec = file, spec
        names = list(filter(None, [None if spec.windowing else spec.columns.id, spec.columns.group]))
        tables = _IdFiles(file, spec, options, names).tables()
        shared = [name for name in names if all(name in table.column_names for table in tables.values())]
        if not shared:
            raise DataError(f"The files of {file} name different things.", f"Give each a column {names[0]}.")
        self.column = shared[0]
        pieces = [table.select([self.column]) for table in tables.values()] or [pa.table({self.column: pa.nulls(0)})]
        ids = column_of(concat_unlike(pieces), self.column)
        with column_errors(file):
            require_whole(ids, self.column)
        self.ids = ids.filter(~is_missing(ids)).unique()
        if not len(self.ids):
            raise DataError(f"{file} has no {self.column}.", "Check the export.")
        self.table = with_an_id(spec, pa.table({self.column: self.ids}))

    def hashed(self) -> SeenRows:
        stand_in = {self._spec.columns.id: pa.repeat(NO_ROW, len(self.ids))}
        return SeenRows.of(self._spec, [pa.table(stand_in | {self.column: self.ids})])

    def not_among(self, tables: list[pa.Table]) -> int:
        """How many are not. Refuses one that is there but for its leading zeros, which a spreadsheet drops."""
        missing = canonical(self.ids)
        columns = [column_of(table, self.column) for table in tables if self.column in table.column_names]
        for column in columns:
            loosely = is_number(column.type) or is_number(self.ids.type)
            ours, theirs = (without_padding(ids) if loosely else ids for ids in (missing, canonical(column)))
            missing = missing.filter(pc.invert(pc.is_in(ours, theirs)))
        for theirs in map(canonical, columns if len(missing) else ()):
            if padded := theirs.filter(pc.is_in(without_padding(theirs), missing)):
                raise DataError(
                    f"{self._file} has the id {without_padding(padded)[0]}, and the cache {padded[0]}.",
                    "Save ids as text, with their leading zeros.",
                )
        return len(missing)
