"""A request gets the same reply by a layout as by the long way, through the codec."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.strategies import json_bodies, json_values
from support.wire import JSON, entry, predicting, v2

from envelopes import Envelope, Outputs, RequestError, Schema
from envelopes._protocols import oip
from envelopes._schema.schema import assemble
from envelopes._schema.signature import FRAME, Signature
from envelopes._schema.spec import TensorSpec
from envelopes.testing import LocalModel, message


class LongWay(Envelope):
    def format_output(self, outputs, request):
        return super().format_output(outputs, request)


def refuse_threes(x):
    if (x == 3).any():
        raise RequestError("three")
    return x


RESULTS = {
    "echo": lambda x: {"x": x},
    "two": lambda x: {"b": x > 1, "a": x.T.copy().T[..., ::-1]},
    "torch": lambda x: torch.from_numpy(x.astype("float64")),
    "half": lambda x: x.astype("float16"),
    "big-endian": lambda x: x.astype(">f4"),
    "nan": lambda x: np.where(x > 1, np.nan, x),
    "list": lambda x: x.tolist(),
    "sum": lambda x: x.sum(),
    "empty": lambda x: np.zeros((len(x), 0)),
    "notes": lambda x: {"x": x, "envelopes.prompt_tokens": np.ones(len(x))},
    "parameters": lambda x: Outputs({"x": x}, {"k": 1}),
    "refusal": refuse_threes,
}
SCHEMAS = [
    None,
    Schema([{"name": "x", "datatype": "FP32", "shape": [-1]}]),
    Schema(outputs=[{"name": "x", "datatype": "INT64", "shape": [-1, 2]}]),
]
HEADERS = [
    *[JSON] * 5,
    {},
    {"Content-Type": "text/csv"},
    *({**JSON, name: value} for name, value in [("Accept", "text/csv"), ("Accept", "text/event-stream")]),
    *(
        {**JSON, name: value}
        for name, value in [("explain", "True"), ("TraceParent", "a"), ("Content-Encoding", "gzip")]
    ),
    *({**JSON, name: value} for name, value in [("envelopes-dialect", "tfserving"), ("describe", "True")]),
    {**JSON, "Inference-Header-Content-Length": "3"},
]


@st.composite
def bodies(draw):
    shape = draw(st.sampled_from([[2], [1, 2], [2, 1], [2, 2]]))
    count = int(np.prod(shape))
    values = draw(st.lists(st.sampled_from([0, 1, 2, 3] * 4 + [0.5, 300, True, None]), min_size=count, max_size=count))
    tensor = entry("x", values, shape, draw(st.sampled_from(["FP32", "UINT8"])))
    odd = {
        draw(st.sampled_from(["id", "name", "shape", "datatype", "data", "parameters", "outputs"])): draw(json_values)
    }
    asked = [
        {"parameters": {"k": draw(st.sampled_from([1, 1.0, True, None, 2**70, 2.0**70]))}},
        {"outputs": [{"name": "a"}]},
    ]
    forms = [{"inputs": [tensor], **more} for more in [{}] * 4 + asked] + [
        {"id": "é", "inputs": [tensor]},
        {"inputs": [tensor, tensor]},
    ]
    return json.dumps(draw(st.sampled_from([*forms, {"inputs": [tensor], **odd}, {"inputs": [tensor | odd]}])))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(
    sent=st.lists(st.tuples(bodies() | bodies() | json_bodies(), st.sampled_from(HEADERS)), min_size=1, max_size=4),
    result=st.sampled_from(list(RESULTS)),
    schema=st.sampled_from(SCHEMAS),
)
def test_both_ways_agree(sent, result, schema):
    def predict(inputs, parameters):
        return RESULTS[result](inputs["x"] + len(repr(parameters)) if parameters else inputs["x"])

    handler = predicting(predict, schema)
    short = LocalModel(handler, config={"batchSize": 8})
    long = LocalModel(handler, LongWay, config={"batchSize": 8})
    for shape in ([2], [1, 2], [2, 1], [2, 2]):  # so that the layouts are known
        for model in (short, long):
            model.send(v2(entry("x", [1] * int(np.prod(shape)), shape)))
    batch = [message(body, headers, f"id-{index}") for index, (body, headers) in enumerate(sent * 2)]
    assert [short.send_batch(batch) for _ in range(2)] == [long.send_batch(batch) for _ in range(2)]


def framed(document, section, content_type="application/octet-stream", miscount=0):
    text = json.dumps(document).encode()
    return text + section, {"Content-Type": content_type, "Inference-Header-Content-Length": str(len(text) + miscount)}


def raw_entry(name, shape, datatype, size):
    return {"name": name, "shape": shape, "datatype": datatype, "parameters": {"binary_data_size": size}}


def mostly(usual, *others):
    return st.sampled_from([usual] * 3 * len(others) + list(others))


@st.composite
def binary_requests(draw):
    """Two of one layout, with other values and ids."""
    shape = draw(mostly([1, 2], [2], [2, 2], [-1, 2], [0, 2], [], [1.0, 2]))
    datatype, width = draw(mostly(("FP32", 4), ("UINT8", 1), ("BOOL", 1), ("FP16", 2), ("BF16", 2), ("fp32", 4)))
    size = abs(int(np.prod(shape))) * width
    inputs = [raw_entry(name, shape, datatype, size) for name in draw(mostly("x", "xy", "yx", "xx"))]
    binary = {"parameters": {"binary_data_output": True}}
    asked = draw(
        mostly(
            binary,
            {},
            {"parameters": {"binary_data_output": True, "k": 1}},
            {"parameters": None},
            {"outputs": [{"name": "x", "parameters": {"binary_data": True}}]},
            {"outputs": [{"name": "x"}]},
            {**binary, "outputs": [{"name": "a"}, {"name": "b"}]},
            {**binary, "outputs": [{"name": "b"}, {"name": "a", "parameters": {"binary_data": False}}]},
            {**binary, "outputs": [{"name": "x", "parameters": {"classification": 1}}]},
        )
    )
    content_type = draw(mostly("application/octet-stream", "application/json", "text/csv"))
    sent = []
    for _ in range(2):
        length = max(size * len(inputs) + draw(mostly(0, 1, -1)), 0)
        section = bytes(draw(st.lists(mostly(1, 0, 3, 64, 255), min_size=length, max_size=length)))
        own_id = draw(mostly({}, {"id": "é"}, {"id": ""}, {"id": 1}, {"id": None}))
        sent.append(framed({**own_id, "inputs": inputs, **asked}, section, content_type, draw(mostly(0, 1, -1))))
    return sent


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(
    pairs=st.lists(binary_requests(), min_size=1, max_size=2),
    result=mostly("echo", *RESULTS),
    schema=mostly(*SCHEMAS),
)
def test_both_ways_agree_in_binary(pairs, result, schema):
    handler = predicting(lambda inputs, parameters: RESULTS[result](inputs["x"]) if not parameters else 7, schema)
    short = LocalModel(handler, config={"batchSize": 8})
    long = LocalModel(handler, LongWay, config={"batchSize": 8})
    batch = [message(*one, f"id-{index}") for index, one in enumerate(one for pair in pairs for one in pair)]
    for sent in (batch[:1], batch, batch, batch[1:2]):
        assert short.send_batch(sent) == long.send_batch(sent)


TABLE = Signature(
    tuple(TensorSpec(name, datatype, (-1,)) for name, datatype in [("text", "BYTES"), ("count", "INT64")]), None, FRAME
)


@given(
    sent=st.lists(
        st.tuples(mostly("a", "é", "", "\0", "YQ==", '"a"', None, 1), mostly(1, 1.5, 2.0, None, True, 2**53 + 1)),
        min_size=2,
        max_size=6,
    ),
    shape=st.sampled_from([[1], [1, 1]]),
    datatype=st.sampled_from(["INT64", "FP64"]),
    content_type=mostly(None, "str", "base64", "pd_json"),
    asked=mostly([], ["half"], ["half", "length"]),
)
def test_both_ways_agree_on_a_table(sent, shape, datatype, content_type, asked):
    def predict(inputs, parameters):
        told = [len(repr((text, inputs["count"].dtype))) for text in inputs["text"]]
        return {"length": np.array(told), "half": inputs["count"] / 2}

    gives = Signature(tuple(TensorSpec(name, "INT64", (-1,)) for name in ("length", "half")), None, FRAME)
    handler = predicting(predict, assemble(TABLE, gives, {}))
    short, long = LocalModel(handler), LocalModel(handler, LongWay)
    marked = {"parameters": {"content_type": content_type}} if content_type else {}
    for text, count in sent:
        inputs = [entry("text", [text], shape, "BYTES", **marked), entry("count", [count], shape, datatype)]
        request = message(json.dumps({"inputs": inputs, "outputs": [{"name": name} for name in asked]}), JSON, "id")
        assert short.send(request) == long.send(request)


def small_json(number):
    return v2(entry("x", [number], [1, 1]))


def small_text(number):
    return v2(entry("x", [str(number)], [1], "BYTES"))


def small_binary(number):
    document = {"id": str(number), "inputs": [raw_entry("x", [1, 1], "UINT8", 1)]}
    return message(*framed(document, bytes([number])))


@pytest.mark.parametrize("request_for", [small_json, small_text, small_binary])
@pytest.mark.parametrize(("dialect", "expected"), [("auto", 1), (LongWay, 3)])
def test_only_the_first_of_a_layout_goes_the_long_way(monkeypatch, dialect, expected, request_for):
    seen, from_frame = [], oip.from_frame
    monkeypatch.setattr(oip, "from_frame", lambda *given: seen.append(given) or from_frame(*given))
    model = LocalModel(predicting(lambda inputs, _: inputs), dialect)
    assert [model.send(request_for(n)).status for n in range(3)] == [200] * 3
    assert len(seen) == expected


def test_a_layout_takes_no_request_past_the_limit():
    model = LocalModel(predicting(lambda inputs, _: inputs), config={"envelope": {"max_request_bytes": 10_000}})
    inputs = [raw_entry("x", [1, 9000], "UINT8", 9000)]
    sent = [framed({"id": "i" * length, "inputs": inputs}, bytes(9000)) for length in (1, 1, 2000)]
    assert [model.send(message(*one)).status for one in sent] == [200, 200, 413]
