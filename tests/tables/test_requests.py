"""Every way to send a table, to a packed model and to handlers of the user's."""

import io
import json
from pathlib import Path

import joblib
import numpy as np
import pandas
import pyarrow
import pytest
import requests
import tritonclient.grpc as triton
from packing.tools import succeeds
from sklearn.linear_model import LogisticRegression
from support.gateway import gateway
from tables.customers import AS_JSON, CLASSES, TABLE, TEXT, assert_as_library, encoded, packed, scored

from envelopes import Client, ClientError, Schema, TensorHandler
from envelopes._tensors.errors import ConfigError
from envelopes.testing import LocalModel, message

HANDLER = """
import joblib, pandas
from envelopes import TensorHandler

class Churn(TensorHandler):
    def initialize(self, context):
        self.pipe = joblib.load("churn.joblib")

    def predict(self, inputs{}):
        table = pandas.DataFrame(inputs)
        return {{"prediction": self.pipe.predict(table), "probabilities": self.pipe.predict_proba(table)}}
"""
CALLER = """
import pandas
from envelopes import Model, TensorHandler

class Caller(TensorHandler):
    churn = Model("churn")

    def predict(self, inputs{}):
        inputs["zip"] = inputs["zip"].astype(int)
        return self.churn.infer(inputs)
"""
PIPELINE = encoded(LogisticRegression()).fit(TABLE, CLASSES)
RECORDS = TABLE.astype(object).where(TABLE.notna(), None).to_dict("records")
MODELS = pytest.mark.parametrize("name", ["churn", "obvious", "typed"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home := tmp_path_factory.mktemp("churn"))
        joblib.dump(PIPELINE, "churn.joblib")
        packed("churn.joblib", sample=TEXT)
        for name, annotation in (("obvious", ""), ("typed", ": pandas.DataFrame")):
            Path(f"{name}.py").write_text(HANDLER.format(annotation))
            packed("churn.joblib", "--name", name, "--handler", f"{name}.py", sample=TEXT)
            Path(f"over_{name}.py").write_text(CALLER.format(annotation))
            packed(f"over_{name}.py", sample=TEXT)
    with gateway(home / "store") as running:
        yield running


def invoke(server, name, body):
    return requests.post(f"{server.url}/models/{name}/invoke", json=body, timeout=30)


@MODELS
@pytest.mark.parametrize(
    "change",
    [
        lambda table: table,
        lambda table: table.iloc[:, ::-1].astype({"agreed": "boolean", "region": "string", "spend": "Float64"}),
        lambda table: table.astype({"my plan": "category", "zip": "category", "age": "Int32", "joined": "M8[s]"}),
    ],
    ids=["read_csv", "nullable", "categories-and-dates"],
)
def test_client_with_a_data_frame(server, name, change):
    assert_as_library(Client(server.url).infer(name, change(TABLE)), PIPELINE, TABLE)


@MODELS
@pytest.mark.parametrize(
    "body",
    [
        RECORDS,
        [list(record.values()) for record in RECORDS],
        {name: [record[name] for record in RECORDS] for name in TABLE},
        {"dataframe_records": RECORDS},
        {"dataframe_split": {"columns": [*TABLE][::-1], "index": [], "data": [[*r.values()][::-1] for r in RECORDS]}},
    ],
    ids=["records", "rows", "columns", "mlflow-records", "mlflow-split"],
)
def test_json(server, name, body):
    assert_as_library(invoke(server, name, body).json(), PIPELINE, TABLE)


@MODELS
def test_one_record_at_a_time_with_gaps_that_the_sample_lacked(server, name):
    table = TABLE[:12].assign(age=[np.nan, 30.5, *TABLE.age[2:12]], is_new=[True, False, np.nan, *[True] * 9])
    for at, record in enumerate(table.astype(object).where(table.notna(), None).to_dict("records")):
        assert_as_library(invoke(server, name, record).json(), PIPELINE, table[at : at + 1])
    assert_as_library(Client(server.url).infer(name, table), PIPELINE, table)
    assert_as_library(Client(server.url).infer(name, RECORDS[0]), PIPELINE, TABLE[:1])


@pytest.mark.parametrize("name", ["over_obvious", "over_typed"])
def test_a_pipeline_hands_its_table_to_a_part(server, name):
    table = TABLE.assign(age=TABLE.age.where(TABLE.index != 3)) if name == "over_typed" else TABLE
    assert_as_library(Client(server.url).infer(name, table.astype({"zip": str})), PIPELINE, table)


@pytest.mark.parametrize("table", [TABLE.to_dict("records"), pyarrow.table(TABLE)], ids=["records", "arrow"])
def test_client_with_other_tables(server, table):
    assert_as_library(Client(server.url).infer("churn", table), PIPELINE, TABLE)


def test_tfserving(server):
    rows = requests.post(f"{server.url}/v1/models/churn:predict", json={"instances": RECORDS}, timeout=30).json()
    answer = {key: [row[key] for row in rows["predictions"]] for key in ("prediction", "probabilities")}
    assert_as_library(answer, PIPELINE, TABLE)


def test_grpc(server):
    inputs = []
    for name, column in TABLE.items():
        if name == "agreed":
            array = column.to_numpy(float)
        else:
            array = column.to_numpy() if column.dtype.kind != "O" else column.fillna("").to_numpy(object)
        inputs.append(triton.InferInput(name, array.shape, triton.np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    with triton.InferenceServerClient(server.grpc) as client:
        assert [one.name for one in client.get_model_metadata("churn").inputs] == list(TABLE)
        result = client.infer("churn", inputs)
    assert_as_library({key: result.as_numpy(key) for key in ("prediction", "probabilities")}, PIPELINE, TABLE)


@pytest.mark.parametrize("has_nulls", [False, True])
def test_v2_as_mlservers_pandas_codec_writes_it(server, has_nulls):
    inputs = []
    for name, column in TABLE.items():
        entry = {"name": name, "shape": [len(column), 1], "data": [record[name] for record in RECORDS]}
        entry["datatype"] = {"i": "INT64", "f": "FP64", "b": "BOOL", "O": "BYTES"}[column.dtype.kind]
        if has_nulls and name == "agreed":
            entry["datatype"] = "BOOL"
        elif entry["datatype"] == "BYTES" and None in entry["data"] and not has_nulls:
            entry.update(data=list(map(json.dumps, entry["data"])), parameters={"content_type": "pd_json"})
        elif entry["datatype"] == "BYTES":
            entry["parameters"] = {"content_type": "str"}
        inputs.append(entry)
    body = {"parameters": {"content_type": "pd"}, "inputs": inputs}
    outputs = requests.post(f"{server.url}/v2/models/churn/infer", json=body, timeout=30).json()["outputs"]
    assert_as_library({one["name"]: np.reshape(one["data"], one["shape"]) for one in outputs}, PIPELINE, TABLE)


@pytest.mark.parametrize(
    ("file", "flags"),
    [("t.csv", []), ("t.csv", ["--chunk-rows", "7"]), ("t.txt", []), ("t.jsonl", []), ("t.parquet", [])],
)
def test_infer(server, tmp_path, file, flags):
    table = TABLE.assign(age=TABLE.age.where(TABLE.index != 100))
    table.astype({"age": "Int64"}).to_csv(tmp_path / "t.csv", index=False, na_rep="NA")
    table.to_csv(tmp_path / "t.txt")
    table.to_json(tmp_path / "t.jsonl", orient="records", lines=True, double_precision=15)
    table.assign(joined=pandas.to_datetime(table.joined).dt.date).to_parquet(tmp_path / "t.parquet")
    assert_as_library(
        json.loads(succeeds("infer", "churn", file, *flags, "--url", server.url, cwd=tmp_path)), PIPELINE, table
    )


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({key: value for key, value in RECORDS[0].items() if key != "zip"}, "'zip' is missing"),
        ({**RECORDS[0], "colour": 1}, "'colour' is unknown"),
        ([RECORDS[0], {**RECORDS[0], "colour": 1}], "only one has 'colour'"),
        ({**RECORDS[0], "age": "old"}, "'age'"),
        ({**RECORDS[0], "region": 7}, "'region'"),
        ({**RECORDS[0], "is_new": 2}, "'is_new'"),
        ({**RECORDS[0], "age": [1, 2]}, "'age' has 2 rows"),
        ([RECORDS[0], {**RECORDS[0], "id": None}], "'id': as floats, these lose their last digits"),
        ({"dataframe_split": {"columns": ["age", "age"], "data": [[1, 2]]}}, "different names"),
        ({"dataframe_split": {"columns": [*TABLE], "data": [[1, 2]]}}, "row 0 must be a list of 10 values"),
        ({"dataframe_records": []}, "one or more rows"),
        ({"dataframe_records": RECORDS[:1], "params": {"threshold": 1}}, "'threshold' is not supported"),
        ({"dataframe_records": RECORDS[:1], "threshold": 1}, "threshold"),
    ],
)
def test_a_fault_is_named(server, body, words):
    response = invoke(server, "churn", body)
    assert response.status_code == 400
    assert words in response.json()["error"]


def test_client_names_a_missing_column(server):
    with pytest.raises(ClientError, match="'zip' is missing"):
        Client(server.url).infer("churn", TABLE.drop(columns="zip"))


class Seen(TensorHandler):
    def predict(self, inputs: "pandas.DataFrame"):
        self.tables.append(inputs)
        return {"row": np.arange(len(inputs)) * 0}


def seen(**declared):
    handler = Seen()
    handler.tables = []
    handler.schema = Schema([{"name": name, "datatype": one, "shape": [-1]} for name, one in declared.items()])
    return handler.tables, LocalModel(handler, config={"batchSize": 4, "envelope": {"share_calls": True}})


def test_a_data_frame_with_no_schema_is_what_pandas_reads():
    tables, model = seen()
    scored(model, TEXT)
    expected = pandas.read_csv(io.StringIO(TEXT), dtype={"zip": str}).astype({"agreed": float})
    pandas.testing.assert_frame_equal(tables[0], expected, rtol=1e-15, atol=0)
    assert model.send([{"x": 0.1, "text": "NA"}, {"x": None, "text": ""}, {"x": 1, "text": None}]).status == 200
    pandas.testing.assert_frame_equal(tables[1], pandas.DataFrame({"x": [0.1, None, 1], "text": ["NA", "", np.nan]}))
    model.infer(tables[1])
    pandas.testing.assert_frame_equal(tables[2], tables[1])
    assert "header" in model.send("1,2\n3,4", AS_JSON).json()["error"]


def test_a_gap_in_one_request_changes_no_datatype_in_another():
    tables, model = seen()
    model.send_batch([message({"n": n}) for n in (1, None, 2)])
    assert [(table.n.dtype.kind, len(table)) for table in tables] == [("i", 2), ("f", 1)]


def test_declared_datatypes_hold_for_a_data_frame():
    tables, model = seen(n="INT64", text="BYTES")
    assert [model.send({"n": n, "text": None}).status for n in (1, 1.5, None)] == [200, 400, 400]
    assert tables[0].text.str.len().isna().all()
    with pytest.raises(ConfigError, match="each input must be a column"):
        LocalModel(Seen, config={"envelope": {"inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]}})


def test_text_is_str_only_where_pack_made_the_schema(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "import envelopes\nclass H(envelopes.TensorHandler):\n    def predict(self, inputs):\n        return {}\n"
    Path("h.py").write_text(source.format("{'seen': list(map(repr, inputs['text'])), 'text': inputs['text']}"))
    Path("rows.py").write_text("def handle(rows, context):\n    return rows and [repr(row['data']) for row in rows]\n")
    model = packed("h.py", sample="n,text\n1,a\n")
    assert scored(model, "n,text\n1,å\n2,NA\n") == {"seen": ["'å'", "nan"], "text": ["å", ""]}
    assert "'n'" in model.send("n,text\n1.5,a\n", AS_JSON).json()["error"]
    assert packed("rows.py", sample="text\nThis is a sentence.\n").send([{"text": ""}, {"text": "å"}]).json() == [
        "''",
        "'å'",
    ]

    class Earlier(TensorHandler):
        schema = Schema.from_samples(pandas.DataFrame({"n": [1], "text": ["a"]}))

        def predict(self, inputs):
            return {"seen": list(map(repr, inputs["text"]))}

    assert LocalModel(Earlier).send({"n": 1, "text": "NA"}).json() == ["b'NA'"]
