"""A key means the same in every type and spelling, and different keys stay different."""

import tempfile
import unicodedata
import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.base.errors import DataError
from pipelines.features.read_options import ReadOptions
from pipelines.features.specs import make_spec
from pipelines.keys.dates import days
from pipelines.keys.ids import canonical
from pipelines.keys.repeats import count_repeats, key_hashes
from pipelines.keys.row_keys import group_hashes
from pipelines.keys.seen import SeenRows
from pipelines.labels.label_table import LabelTable
from pipelines.labels.labelled import label_rows
from tests.support import CLASSES, at, read, write

SPEC = make_spec("probability", {})


def typed(kind, spell=lambda value: value):
    return lambda values: pa.array(list(map(spell, values)), kind)


def text_forms(spell):
    return [
        *(typed(kind, spell) for kind in (pa.string(), pa.large_string(), pa.string_view())),
        typed(pa.binary(), lambda value: spell(value).encode()),
        typed(pa.string(), lambda value: f"{spell(value)}  "),
        lambda values: typed(pa.string(), spell)(values).dictionary_encode(),
    ]


NUMBER_FORMS = [
    *(typed(kind) for kind in (pa.int64(), pa.uint64())),
    typed(pa.float64(), float),
    *(typed(pa.decimal128(38, scale), Decimal) for scale in (0, 3, 18)),
    typed(pa.string(), lambda number: f"{number}.0"),
    *text_forms(str),
]
UUID_FORMS = [
    *(typed(kind, lambda key: key.bytes) for kind in (pa.uuid(), pa.binary(16), pa.binary())),
    *(typed(pa.string(), spell) for spell in (lambda key: str(key).upper(), lambda key: key.hex, "{{{}}}".format)),
    *text_forms(str),
]
NAME_FORMS = [typed(pa.string(), lambda name: unicodedata.normalize("NFD", name)), *text_forms(str)]
ID_KINDS = [
    (st.integers(0, 2**53 - 1) | st.integers(0, 40), NUMBER_FORMS),
    (st.uuids(version=4), UUID_FORMS),
    (st.text("abAB07é-", min_size=1, max_size=4), NAME_FORMS),
]


def midnight(zone):
    return lambda day: datetime.combine(day, time(), zone)


DATE_FORMS = [
    *(typed(kind) for kind in (pa.date32(), pa.date64())),
    *(typed(pa.timestamp(unit), midnight(None)) for unit in ("ms", "ns")),
    *(typed(pa.timestamp("us", zone), midnight(ZoneInfo(zone))) for zone in ("UTC", "Asia/Tokyo", "America/Denver")),
    typed(pa.timestamp("us"), lambda day: datetime.combine(day, time(23, 59, 59))),
    typed(pa.int32(), lambda day: int(f"{day:%Y%m%d}")),
    *(
        typed(pa.string(), f"{{:{spelling}}}".format)
        for spelling in (
            "%Y-%m-%d",
            "%Y/%m/%d",
            "%d %b %Y",
            "%B %d, %Y",
            "%Y-%m-%dT00:00:00+09:00",
            "%Y-%m-%d 00:00:00Z",
        )
    ),
]


@st.composite
def two_spellings(draw):
    """Distinct keys, as the columns of two files."""
    ids, forms = draw(st.sampled_from(ID_KINDS))
    dates = st.dates(date(2020, 1, 1), date(2020, 1, 3)) | st.dates(date(1990, 1, 1), date(2040, 1, 1))
    ids, dates = zip(*draw(st.lists(st.tuples(ids, dates), min_size=2, max_size=6, unique=True)), strict=True)
    return [
        {"customer_id": draw(st.sampled_from(forms))(ids), "as_of": draw(st.sampled_from(DATE_FORMS))(dates)}
        for _ in range(2)
    ]


def as_read(folder, name, keys, **options):
    pooled = np.ones((len(keys["customer_id"]), 3))
    table, _, rejected = read("probability", write(Path(folder, name), keys | {"pooled": pooled}), **options)
    assert rejected == {}
    return table


@given(two_spellings())
def test_labels_find_their_rows_and_no_others(spellings):
    features, labels = spellings
    classes = [index % 3 for index in range(len(labels["customer_id"]))]
    with tempfile.TemporaryDirectory() as folder:
        rows = as_read(folder, "rows.parquet", features)
        file = write(Path(folder, "labels.parquet"), labels | {"label": [CLASSES[index] for index in classes]})
        found = label_rows(SPEC, [("rows", rows)], LabelTable(at(file), SPEC, ReadOptions()))
    assert found.targets["label"].tolist() == classes


@given(two_spellings())
def test_the_split_the_seen_rows_and_the_repeats_agree(spellings):
    with tempfile.TemporaryDirectory() as folder:
        one, other = (as_read(folder, f"{index}.parquet", keys) for index, keys in enumerate(spellings))
    assert group_hashes(SPEC, one).tolist() == group_hashes(SPEC, other).tolist()
    assert SeenRows.of(SPEC, [one[:1]]).contains(SPEC, other).tolist() == [True] + [False] * (len(other) - 1)
    assert count_repeats(np.concatenate([key_hashes(SPEC, one), key_hashes(SPEC, other)])) == len(one)


@given(st.integers(2**53, 2**63 - 1), st.sampled_from([float, lambda n: str(float(n)), "{:.5E}".format, "{}.0".format]))
def test_an_id_that_has_lost_digits_is_rejected(number, spell):
    with tempfile.TemporaryDirectory() as folder:
        keys = {"customer_id": [spell(number), spell(7)], "pooled": np.ones((2, 3))}
        table, _, rejected = read("probability", write(Path(folder, "a.parquet"), keys))
    assert (len(table), ["lost digits" in reason for reason in rejected.values()]) == (1, [True])


@given(
    st.dates(date(2020, 1, 1), date(2030, 1, 1)),
    st.sampled_from(["Europe/Berlin", "Asia/Kolkata", "Asia/Shanghai", "Australia/Adelaide", "Pacific/Auckland"]),
    st.sampled_from(
        [typed(pa.timestamp("ns")), typed(pa.timestamp("us", "UTC")), typed(pa.string(), "{:%FT%TZ}".format)]
    ),
)
def test_an_eastern_midnight_in_utc_is_refused_until_its_zone_is_stated(day, zone, form):
    keys = {"customer_id": [1], "as_of": form([midnight(ZoneInfo(zone))(day).astimezone(UTC).replace(tzinfo=None)])}
    with tempfile.TemporaryDirectory() as folder:
        with pytest.raises(DataError, match=r"next day's midnight.*--timezone"):
            as_read(folder, "a.parquet", keys)
        assert str(as_read(folder, "a.parquet", keys, timezone=zone)["as_of"][0]) == str(day)


def test_summer_time_goes_on_after_2037():
    column = typed(pa.timestamp("us", "America/Denver"), midnight(ZoneInfo("America/Denver")))([date(2038, 4, 1)])
    assert days(column, "as_of").to_pylist() == [date(2038, 4, 1)]


def test_a_uuid_is_not_taken_for_text_or_text_for_a_uuid(tmp_path):
    key = uuid.UUID(int=5 << 100, version=4)
    column = pa.array([key.bytes, b"CUSTOMER-0000001"], pa.binary(16))
    assert canonical(column).to_pylist() == [str(key), "CUSTOMER-0000001"]
