"""Class labels, however a file spells them."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heads.rows import Array, ColumnError, Problems
from heads.rows.sequences import column_of, is_missing

NO_LABEL = -1
UNKNOWN = -2
YES = {"true", "yes", "y"}
NO = {"false", "no", "n"}


def class_indexes(table: pa.Table, name: str, classes: Sequence[str], problems: Problems, positive: int = 1) -> Array:
    """Labels, given by name in any letter case or by index, as indexes: -1 where there is none.

    Of two classes, true means the one that is called so, else the `positive` one.
    """
    try:
        labels = column_of(table, name)
        encoded = pc.if_else(is_missing(labels), None, labels.cast(pa.string())).dictionary_encode()
    except pa.ArrowException as error:
        raise ColumnError(f"{name} holds {table[name].type}; expected a class name or index") from error
    known = _spellings([label.casefold() for label in classes], positive)
    spellings = encoded.dictionary.to_pylist()
    codes = encoded.indices.fill_null(len(spellings)).to_numpy()
    lookup = np.array([_index(text, known) for text in spellings] + [NO_LABEL])  # nulls have the last code
    hint = f"(the head's classes are {', '.join(classes[:30])})"
    for code in np.flatnonzero(lookup == UNKNOWN)[:20]:
        problems.add(codes == code, f"unknown {name} {spellings[code]!r} {hint}")
    problems.add(lookup[codes] == UNKNOWN, f"unknown {name} {hint}")
    indexes: Array = lookup[codes].clip(min=NO_LABEL)
    return indexes


def _spellings(classes: list[str], positive: int) -> dict[str, int]:
    names = {label: index for index, label in enumerate(classes)}
    if any(label.isdigit() for label in classes):
        return names  # with classes named 1 and 2, the label 1 is a name and 0 is a mistake
    others = {str(index): index for index in range(len(classes))}
    if len(classes) == 2:
        if classes[0] in YES or classes[1] in NO:
            positive = 0
        elif classes[1] in YES or classes[0] in NO:
            positive = 1
        others |= {"true": positive, "false": 1 - positive}
    return others | names


def _index(text: str, known: dict[str, int]) -> int:
    text = text.strip().casefold()
    whole_number = re.sub(r"(?<=\d)\.0*$|(?<=^0)e-\d+$", "", text)  # as floats and decimals spell one
    return known.get(text, known.get(whole_number, UNKNOWN))
