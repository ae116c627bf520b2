"""What a handler that works in pandas gives back."""

from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas
import pytest
from support.wire import entry, predicting, v2
from tables.customers import packed, scored

from envelopes.testing import LocalModel, message

DAYS = pandas.to_datetime(["2024-12-31", None])
COLUMNS = [
    (pandas.Series([1.5, None], index=[9, 0]), "FP64", [1.5, None]),
    (pandas.Series([1, 2], dtype="Int32"), "INT32", [1, 2]),
    (pandas.Series([1, None], dtype="Int64"), "FP64", [1, None]),
    (pandas.Series([0.5, None], dtype="Float32"), "FP32", [0.5, None]),
    (pandas.Series([1, None], dtype="int64[pyarrow]"), "FP64", [1, None]),
    (pandas.Series([True, False], dtype="boolean"), "BOOL", [True, False]),
    (pandas.Series([True, None]), "FP64", [1, None]),
    (pandas.Series([2**63 + 1, 1], dtype=object), "UINT64", [2**63 + 1, 1]),
    (pandas.Series([Decimal("1.5"), None]), "FP64", [1.5, None]),
    *[(pandas.Series(["å", None], dtype=one), "BYTES", ["å", ""]) for one in (object, "string", "category")],
    (pandas.Categorical([2**60 + 1, 3]), "INT64", [2**60 + 1, 3]),
    (pandas.cut([1, 5], [0, 2]), "BYTES", ["(0, 2]", ""]),
    (pandas.Index(["a", "b"]), "BYTES", ["a", "b"]),
    (DAYS, "BYTES", ["2024-12-31", ""]),
    (DAYS.to_numpy("M8[D]"), "BYTES", ["2024-12-31", ""]),
    (pandas.Series([[1, 2], [3, 4]]), "INT64", [1, 2, 3, 4]),
    (pandas.Series([2**60 + 1, None], dtype="Int64"), "BYTES", [f"[{2**60 + 1},null]"]),
]


def outputs(result):
    reply = LocalModel(predicting(lambda *_: result)).send(v2(entry("x", [1, 2], [2, 1])))
    assert reply.status == 200, reply.body
    return [(one["name"], one["datatype"], one["data"]) for one in reply.json()["outputs"]]


@pytest.mark.parametrize(("column", "datatype", "values"), COLUMNS)
def test_a_column_is_an_output(column, datatype, values):
    assert outputs({"y": column}) == [("y", datatype, values)]
    assert outputs(column) == [("output-0", datatype, values)]
    assert outputs((column, column))[1] == ("output-1", datatype, values)
    if not isinstance(column, np.ndarray):
        assert outputs(pandas.DataFrame({"y": column})) == [("y", datatype, values)]


def test_pandas_inside_json():
    table = pandas.DataFrame({"n": pandas.array([1, None]), "day": DAYS})
    result = {"rows": {"whole": table, "records": table.to_dict("records"), "column": table.n}}
    assert LocalModel(predicting(lambda *_: result)).send([1]).json()["rows"] == {
        "whole": [{"n": 1, "day": "2024-12-31"}, {"n": None, "day": None}],
        "records": [{"n": 1, "day": "2024-12-31 00:00:00"}, {"n": None, "day": None}],
        "column": [1, None],
    }


def test_a_row_handler_may_return_a_series():
    model = LocalModel(lambda rows, _: rows and pandas.Series(rows, dtype="category"))
    assert model.send({"instances": ["a", None]}).json() == {"predictions": ["a", None]}


def test_columns_are_shared_and_a_gap_changes_no_other_callers_datatype():
    sizes = []

    def predict(inputs, _):
        sizes.append(len(inputs["x"]))
        ids = pandas.Series(inputs["x"][:, 0], index=inputs["x"][:, 0] * 0.5, dtype="Int64")
        return {"id": ids.where(ids > 0), "half": pandas.Series(inputs["x"][:, 0] / 2)}

    model = LocalModel(predicting(predict), config={"batchSize": 2, "envelope": {"share_calls": True}})
    first, second = model.send_batch([message({"x": [[2**60 + 1]]}), message({"x": [[-1]]})])
    assert (first.json()["id"], second.json(), sizes) == ([2**60 + 1], {"id": [None], "half": [-0.5]}, [2])


def test_outputs_may_have_gaps_that_the_samples_lacked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("h.py").write_text(
        "import envelopes, pandas\n"
        "class H(envelopes.TensorHandler):\n"
        "    def predict(self, inputs: pandas.DataFrame):\n"
        "        return {'twice': inputs.n * 2, 'word': inputs.n.map({1: 'one'})}\n"
    )
    model = packed("h.py", sample="n,text\n1,a\n")
    assert scored(model, "n,text\n1,a\n") == {"twice": [2], "word": ["one"]}
    assert scored(model, "n,text\n,a\n0.25,b\n") == {"twice": [None, 0.5], "word": ["", ""]}
