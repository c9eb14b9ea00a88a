"""Dates however a table spells them. An ambiguous spelling is refused, never guessed."""

import re
from datetime import date, datetime

import pyarrow as pa
from dateutil import parser

from heads.rows import ColumnError

DAY_AND_MONTH = re.compile(r"(\d{1,2})[-/. ](\d{1,2})[-/. ](\d{4}|\d{2})(?!\d)")


def as_dates(column: pa.Array, name: str) -> pa.Array:
    if pa.types.is_temporal(column.type) or pa.types.is_null(column.type):
        return column.cast(pa.date32(), safe=False)
    encoded = column.cast(pa.string()).dictionary_encode()
    spellings = [text.strip() for text in encoded.dictionary.to_pylist()]
    readings = [[_read(text, day_first) for text in spellings] for day_first in (False, True)]
    for text, *dates in zip(spellings, *readings, strict=True):
        if re.match(r"\d\d-(0\d|1[012])-[0-3]\d(?!\d)", text):
            raise ColumnError(f"{name} has the ambiguous date {text!r}: which is the year? Write it as YYYY-MM-DD")
        if text and dates == [None, None]:
            raise ColumnError(f"{name} has {text!r}, which is not a date; write it as YYYY-MM-DD")
    # One value such as 13/01/2024 settles the order of day and month for the whole column.
    possible = [dates for dates in readings if all(day or not text for day, text in zip(dates, spellings, strict=True))]
    if not possible or possible[0] != possible[-1]:
        text = next(text for text, one, other in zip(spellings, *readings, strict=True) if one != other)
        raise ColumnError(
            f"{name} has the ambiguous date {text!r}: is the day or the month first? Write it as YYYY-MM-DD"
        )
    return pa.array(possible[0], pa.date32()).take(encoded.indices)


def _read(text: str, day_first: bool) -> date | None:
    try:
        if numbers := DAY_AND_MONTH.match(text):
            first, second, year = map(int, numbers.groups())
            day, month = (first, second) if day_first else (second, first)
            return date(year if year > 99 else year + (2000 if year < 70 else 1900), month, day)
        if text.isdigit() and len(text) != 8:
            return None
        # With two different defaults, a date that lacks its year, month or day shows itself.
        one, other = (parser.parse(text, default=datetime(2000 + n, n, n), ignoretz=True).date() for n in (1, 3))
    except (ValueError, OverflowError):
        return None
    return one if one == other else None
