"""The two kinds of JSON that are read twice."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.wire import JSON, Echo, entry, error, per_row, v2_binary

from envelopes._protocols import json_bodies
from envelopes._protocols.json_bodies import closed_prefix
from envelopes.testing import LocalModel, message

TEXTS = ["ab"] * 400_000
LIMITED = {"envelope": {"max_rows": 1000}}
LONG = 10**18 + 1


@pytest.mark.parametrize(
    "document",
    [
        {"inputs": [entry("x", TEXTS, datatype="BYTES")]},
        {"inputs": [dict(sorted(entry("x", TEXTS, datatype="BYTES").items()))]},
        {"instances": TEXTS},
        {"instances": [{"a": "b"}] * 200_000},
        {"inputs": {"x": TEXTS}},
        TEXTS,
    ],
    ids=["v2", "v2-sorted", "instances", "objects", "columns", "bare"],
)
def test_too_many_strings_are_refused_before_they_are_read(document):
    model, request = LocalModel(Echo, config=LIMITED), message(document)
    tracemalloc.start()
    try:
        assert "max_rows" in error(model.send(request), 413)
        assert tracemalloc.get_traced_memory()[1] < 6 * len(request.body)
    finally:
        tracemalloc.stop()


def test_quotes_in_binary_data_are_not_looked_at(monkeypatch):
    monkeypatch.setattr(json_bodies, "closed_prefix", None)
    request = v2_binary("x", b'"' * 400_000, [400_000], "UINT8", parameters={"binary_data_output": True})
    assert LocalModel(Echo, config=LIMITED).send(request).status == 200


def test_many_strings_that_are_no_rows_still_reach_the_handler():
    model = LocalModel(per_row(len), config=LIMITED)
    assert model.send({"instances": [TEXTS]}).json() == {"predictions": [len(TEXTS)]}


values = st.recursive(
    st.integers() | st.text('a,[]{}"\\'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('a,]"\\'), inner),
    max_leaves=12,
)


@given(values, st.integers(3, 200))
def test_a_closed_prefix_is_json(value, length):
    body = json.dumps([0, value, 0]).encode()
    prefix = closed_prefix(body, length)
    assert json.loads(prefix)[0] == 0
    assert body.startswith(prefix.rstrip(b"]}"))


@pytest.mark.parametrize("count", [1, 1000])
@pytest.mark.parametrize(
    "form",
    ['{"inputs": [{"name": "x", "shape": [-1], "datatype": "INT64", "data": [%s]}]}', '{"instances": [%s]}', "[%s]"],
)
def test_a_long_whole_number_with_a_point_keeps_its_digits(form, count):
    model = LocalModel(Echo, config={"envelope": {"inputs": [{"name": "x", "datatype": "INT64", "shape": [-1]}]}})
    assert model.send(form % ",".join([f"{LONG}.0"] * count), JSON).body.count(str(LONG).encode()) == count
    assert model.send(form % f"{LONG}.5", JSON).status == 400
