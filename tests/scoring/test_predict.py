"""`load(...).predict`: frames in memory get the scores that `score` publishes."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import riskheads
from tests.support import as_table, clips, customers, register, write

KINDS = {
    "pandas": lambda table: table.to_pandas(),
    "pandas on Arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_arrow,
    "table": lambda table: pa.concat_tables([table[:70], table[70:]]),
    "batch": lambda table: table.to_batches()[0],
}


def as_arrow(frame):
    return pa.Table.from_pandas(frame, preserve_index=False) if isinstance(frame, pd.DataFrame) else pa.table(frame)


def loaded(session, head, **options):
    return riskheads.load(str(register(session, head, **options)))


@pytest.mark.parametrize(("head", "rows"), [("danger", clips(150)), ("probability", customers(150))])
def test_each_kind_of_frame_comes_back_as_that_kind_with_the_published_scores(session, head, rows):
    model = loaded(session, head)
    published = pq.read_table(
        riskheads.score("model/1", write(Path("a.parquet"), rows), to="out", precision="fp32").scores
    )
    for convert in KINDS.values():
        frame = convert(as_table(rows))
        predicted = model.predict(frame)
        assert (type(predicted), len(model.predict(frame[:0]))) == (type(frame), 0)
        table = as_arrow(predicted)
        assert table.column_names == published.column_names == as_arrow(model.predict(frame[:0])).column_names
        for name in published.column_names:
            if name == "frame_danger":
                found, expected = (np.array(one[name].to_pylist(), float) for one in (table, published))
                np.testing.assert_allclose(found, expected, atol=1e-6)
            else:
                assert table[name].to_pylist() == pytest.approx(published[name].to_pylist(), abs=1e-6)


def test_features_may_be_held_in_any_usual_way(session):
    model, rows = loaded(session, "danger"), clips(70)
    features, mask = rows["belief_content"], list(rows["valid_frames"])
    expected = model.predict(as_table(rows))["danger"].to_pylist()
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(features)
    index = pd.Index([7] * 70, name="mine")
    matrices = pd.DataFrame({"Belief Content": list(features), "mask": mask}, index=index)
    predictions = [
        model.predict(matrices, column={"valid_frames": "mask"}),
        model.predict(pd.DataFrame({"belief_content": list(torch.tensor(features)), "valid_frames": mask})),
        model.predict(pa.table({"belief_content": tensors, "valid_frames": mask})),
        model.predict(pl.DataFrame({"belief_content": features, "valid_frames": rows["valid_frames"]})),
        model.predict(as_table(rows | {"belief_content": features.reshape(70, -1)}), shape=(8, 16)),
    ]
    for predicted in predictions:
        assert as_arrow(predicted)["danger"].to_pylist() == pytest.approx(expected, abs=1e-6)
    assert predictions[0].index.equals(index)


def test_what_it_cannot_score_is_named(session):
    model, rows = loaded(session, "probability", trained_with=["tx_length"]), customers(100)
    spoilt = rows["hidden_states"].copy()
    spoilt[90, 0, 0] = np.nan
    without = {name: {key: values for key, values in rows.items() if key != name} for name in rows}
    cases = {
        "row 90: NaN": without["customer_id"] | {"hidden_states": spoilt},
        "4 wide; this model takes 16": customers(width=4),
        "came without tx_length": without["tx_length"],
        "no column hidden_states or pooled": without["hidden_states"],
    }
    for message, columns in cases.items():
        with pytest.raises(riskheads.DataError, match=message):
            model.predict(as_table(columns).to_pandas())
    for row, cell in ((0, None), (70, None), (70, np.zeros((6, 3), np.float32))):
        cells = list(rows["hidden_states"])
        cells[row] = cell
        with pytest.raises(riskheads.DataError, match=f"row {row}: wrong shape"):
            model.predict(pd.DataFrame({0: cells, "tx_length": rows["tx_length"]}), column={"hidden_states": 0})
    with pytest.raises(riskheads.UsageError, match="can't take a str"):
        model.predict("a.parquet")
