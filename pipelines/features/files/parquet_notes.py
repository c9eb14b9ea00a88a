"""What a Parquet file says about its columns outside the columns themselves."""

import json
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from heads.rows import ColumnError
from heads.rows.sequences import column_of


class ParquetNotes:
    def __init__(self, file: pq.ParquetFile) -> None:
        schema = file.schema_arrow
        notes = (file.metadata.metadata or {}) | (schema.metadata or {})
        self._ranges = _range_indexes(json.loads(notes.get(b"pandas", "{}")), file.metadata.num_rows)
        self._class_names = _class_names(json.loads(notes.get(b"huggingface", "{}")))
        # INT96 holds an instant in UTC, which pyarrow takes for a local time.
        self._instants = [leaf.path for leaf in file.schema if leaf.physical_type == "INT96"]
        self._stored: list[str] = schema.names
        self.names = self._stored + [name for name in self._ranges if name not in self._stored]

    def stored(self, names: Collection[str]) -> list[str]:
        return [name for name in names if name in self._stored]

    def restore(
        self, table: pa.Table, wanted: Collection[str], rows: range, numbered: Collection[str], zone: str | None
    ) -> pa.Table:
        """The `wanted` columns of the file's `rows`, as their writer meant them.

        The `numbered` columns keep their class numbers, unless the names of the classes are numbers too.
        """
        columns = {}
        for name in wanted:
            classes = self._class_names.get(name)
            if name not in self._stored:
                index = self._ranges[name][rows.start : rows.stop]
                columns[name] = pa.array(index.start + index.step * np.arange(len(index)))
            elif classes and pa.types.is_integer(table[name].type):
                is_named = name not in numbered or all(label.isdigit() for label in classes)
                columns[name] = _named(name, column_of(table, name), classes) if is_named else table[name]
            elif zone and name in self._instants and not table[name].type.tz:
                columns[name] = table[name].cast(pa.timestamp(table[name].type.unit, "UTC"))
            else:
                columns[name] = table[name]
        return pa.table(columns)


def _range_indexes(pandas: dict[str, list[object]], rows: int) -> dict[str, range]:
    """pandas stores evenly spaced ids that were made the index as a start, a stop and a step."""
    ranges = {}
    for index in pandas.get("index_columns", []):
        if isinstance(index, dict) and index.get("name"):
            values = range(index["start"], index["stop"], index["step"])
            if len(values) == rows:  # else rows were dropped since
                ranges[str(index["name"])] = values
    return ranges


def _class_names(huggingface: dict[str, dict[str, dict[str, object]]]) -> dict[str, list[str]]:
    """Hugging Face stores a ClassLabel as a number, with the names, often in alphabetical order, in the footer."""
    features = huggingface.get("info", {}).get("features", {})
    return {
        name: list(map(str, feature.get("names") or ()))
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _named(name: str, numbers: pa.Array, classes: list[str]) -> pa.Array:
    if (pc.max(numbers).as_py() or 0) >= len(classes):
        raise ColumnError(f"{name} has the class {pc.max(numbers)}, but the file names only {len(classes)} classes")
    return pa.array(classes).take(pc.if_else(pc.less(numbers, 0), None, numbers))  # -1 is their "no label"
