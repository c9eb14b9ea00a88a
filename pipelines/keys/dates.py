"""The day that a value stands for, however a table spells it. An ambiguous one is refused, never guessed."""

import re
from contextlib import suppress
from datetime import datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from heads.rows import ColumnError
from heads.rows.sequences import is_text
from pipelines.base.errors import UsageError
from pipelines.keys.ids import as_text

DAY_AND_MONTH = re.compile(r"(\d{1,2})[-/. ](\d{1,2})[-/. ](\d{4}|\d{2})(?!\d)")
SHORT_YEAR_FIRST = re.compile(r"\d\d-(0\d|1[012])-[0-3]\d(?!\d)")  # 24-01-02, which may also be a day first
ISO_DATE = r"^\d{4}-\d\d-\d\d"
UTC_NAMES = (None, "UTC", "Etc/UTC", "+00:00", "Z")
# Midnight in the zones east of UTC, as hours after UTC's own. West of it, midnight falls on the same date.
EASTERN_MIDNIGHTS = (10, 10.25, 11.25, 13.5, 14.5, 15.25, 17.5, 18.25, 18.5, 19.5, 20.5, *range(11, 24))
WESTERN_MIDNIGHTS = (2.5, 3.5, 9.5, *range(10))


class AmbiguousDateError(ColumnError):
    """It is a date, but which one depends on the order of its parts."""


class _Interpretations(NamedTuple):
    """Of one spelling. None where it is no date in that order."""

    month_first: datetime | None
    day_first: datetime | None


def checked_zone(zone: str | None) -> str | None:
    try:
        return zone and ZoneInfo(zone).key
    except (KeyError, ValueError, OSError) as error:
        raise UsageError(f"There is no time zone {zone}.", "Give a name such as Europe/Berlin, or UTC.") from error


def days(column: pa.Array, name: str, zone: str | None = None) -> pa.Array:
    """Null where a value is missing or is no date. `zone` is the one whose calendar counts."""
    return _days_of(_as_times(column, name, zone), zone)


def sure_days(column: pa.Array, name: str, zone: str | None) -> pa.Array:
    """`days`, refusing times that look like another zone's midnight if no zone is stated."""
    times = _as_times(column, name, zone)
    if zone is None and pa.types.is_timestamp(times.type) and times.type.tz in UTC_NAMES:
        utc = times.cast(pa.timestamp(times.type.unit)).drop_null()
        hours = utc.cast(pa.time64("ns")).cast(pa.int64()).to_numpy() / 3.6e12
        eastern = hours[np.isin(hours, EASTERN_MIDNIGHTS)]
        # Among the times of events, one now and then falls on the hour by chance.
        if len(eastern) and np.isin(hours, EASTERN_MIDNIGHTS + WESTERN_MIDNIGHTS).mean() >= 0.5:
            clock = datetime.min + timedelta(hours=eastern[0])
            raise ColumnError(
                f"{name} has the time {clock:%H:%M} with no zone but UTC, which may be the next day's midnight, as "
                "Spark stores it. State the zone whose dates these are, such as --timezone Europe/Berlin; "
                "--timezone UTC takes them as they stand"
            )
    return _days_of(times, zone)


def as_stored(column: pa.Array, found: pa.Array, zone: str | None) -> pa.Array:
    """`column` in a form whose days, those `found`, need no zone and no other row to be read again."""
    if is_text(column.type):
        as_iso = pc.coalesce(found.cast(column.type), column)
        return as_iso if zone else pc.if_else(pc.match_substring_regex(column, ISO_DATE), column, as_iso)
    return found if zone and pa.types.is_timestamp(column.type) else column


def _days_of(times: pa.Array, zone: str | None) -> pa.Array:
    if not pa.types.is_timestamp(times.type):
        return times.cast(pa.date32())
    as_written = _on_the_clock(times, times.type.tz)
    if not zone:
        return as_written.cast(pa.date32(), safe=False)
    in_zone = _on_the_clock(times, zone)
    # A midnight as written is just a date. A time without a zone is local, unless it is midnight there.
    moves = pc.invert(_is_midnight(as_written)) if times.type.tz else _is_midnight(in_zone)
    return pc.if_else(moves, in_zone, as_written).cast(pa.date32(), safe=False)


def _on_the_clock(times: pa.Array, zone: str | None) -> pa.Array:
    """By Python's rules for zones: Arrow's have no summer time after 2037."""
    times = times.cast(pa.timestamp("us", zone), safe=False)
    if zone in UTC_NAMES:
        return times.cast(pa.timestamp("us"))
    distinct = times.dictionary_encode()
    local = [moment.replace(tzinfo=None) for moment in distinct.dictionary.to_pylist()]
    return pa.array(local, pa.timestamp("us")).take(distinct.indices)


def _is_midnight(local: pa.Array) -> pa.Array:
    return pc.equal(local, pc.floor_temporal(local, unit="day"))


def _as_times(column: pa.Array, name: str, zone: str | None) -> pa.Array:
    kind = column.type
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_null(kind):
        return column
    if pa.types.is_nested(kind):
        raise ColumnError(f"{name} holds {kind}; expected a date")
    encoded = as_text(column).dictionary_encode()
    moments = _parse([text.strip() for text in encoded.dictionary.to_pylist()], name)
    distinct = [_zoneless(moment, zone) if moment else None for moment in moments]
    return pa.array(distinct, pa.timestamp("us")).take(encoded.indices)


def _zoneless(moment: datetime, zone: str | None) -> datetime:
    """A time whose day is settled becomes that day's midnight."""
    if moment.tzinfo and zone and moment.time() != time():
        return datetime.combine(moment.astimezone(ZoneInfo(zone)).date(), time())
    if moment.utcoffset():
        return datetime.combine(moment.date(), time())
    return moment.replace(tzinfo=None)


def _parse(spellings: list[str], name: str) -> list[datetime | None]:
    for text in spellings:
        if SHORT_YEAR_FIRST.match(text):
            raise AmbiguousDateError(
                f"{name} has the ambiguous date {text!r}: which is the year? Write it as YYYY-MM-DD"
            )
    parsed = [_interpretations(text) for text in spellings]
    ambiguous = {text: both for text, both in zip(spellings, parsed, strict=True) if both.month_first != both.day_first}
    # One value such as 13/01/2024 settles the order of day and month for the whole column.
    month_first_fits = all(both.month_first for both in ambiguous.values())
    day_first_fits = all(both.day_first for both in ambiguous.values())
    if ambiguous and month_first_fits == day_first_fits:
        example = next(iter(ambiguous))
        raise AmbiguousDateError(
            f"{name} has the ambiguous date {example!r}: is the day or the month first? Write it as YYYY-MM-DD"
        )
    return [both.month_first if month_first_fits else both.day_first for both in parsed]


def _interpretations(text: str) -> _Interpretations:
    numbers = DAY_AND_MONTH.match(text)
    if not numbers:
        moment = _moment(text)
        return _Interpretations(moment, moment)
    first, second, year = map(int, numbers.groups())
    if year < 100:
        year += 2000 if year < 70 else 1900
    clock = text[numbers.end() :]
    return _Interpretations(
        month_first=_moment(f"{year}-{first:02}-{second:02}{clock}"),
        day_first=_moment(f"{year}-{second:02}-{first:02}{clock}"),
    )


def _moment(text: str) -> datetime | None:
    if (text.isdigit() and len(text) != 8) or re.match(r"\d{4}-(W|1[3-9]|[2-9]\d)", text):
        return None
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    try:
        # With two different defaults, a date that lacks its year, month or day shows itself.
        one = parser.parse(text, default=datetime(2001, 1, 1), tzinfos=_offset)
        other = parser.parse(text, default=datetime(2003, 3, 3), tzinfos=_offset)
    except (ValueError, OverflowError):
        return None
    return one if one == other else None


def _offset(abbreviation: str | None, seconds: int | None) -> int | None:
    """Left to itself, dateutil gives abbreviations the meaning that they have on this machine."""
    return seconds
