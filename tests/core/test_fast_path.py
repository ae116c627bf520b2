import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracle
from support.strategies import json_bodies, json_values
from support.wire import CSV, JSON, Echo, data, error

from envelopes._tensors import json_reader
from envelopes._tensors.json_reader import NumberBlock, detached, read_json
from envelopes.testing import LocalModel, message

MODELS = oracle.models()
needs_simdjson = pytest.mark.skipif(json_reader.simdjson is None, reason="pysimdjson has no wheel here")


def padded(text):
    return text.encode().ljust(json_reader.LAZY_BYTES)


@settings(max_examples=max(400, settings().max_examples))
@given(json_bodies(), st.sampled_from(MODELS))
def test_every_answer_is_the_references(body, model):
    oracle.check(model, message(body, JSON))


@given(st.text("0123456789.-+eE ,\n\r", max_size=30), st.sampled_from(MODELS))
def test_csv_answers_are_the_references(text, model):
    oracle.check(model, message(text, CSV))


@pytest.mark.parametrize("edge", ["\t", "\t\t", " ", "\r", "\v", "\f", "\n\t\n"])
@pytest.mark.parametrize("template", ["8{}", "{}8", "1,2{}", "{}1\n2"])
def test_white_space_around_csv_is_read_alike(template, edge):
    for model in MODELS:
        oracle.check(model, message(template.format(edge), CSV))


@given(json_values, st.booleans())
def test_documents_are_read_as_json_loads_reads_them(value, lazy):
    body = padded(json.dumps(value))
    assert repr(detached(read_json(body, lazy))) == repr(json.loads(body))


@needs_simdjson
def test_large_arrays_stay_out_of_python():
    block = read_json(json.dumps({"x": np.ones((3, 900)).tolist()}).encode(), lazy=True)["x"]
    assert (type(block), block.numbers().shape) == (NumberBlock, (3, 900))


@pytest.mark.parametrize("nesting", ["[[1,2,3],[4]]", "[[1,2],[3,[4]]]", "[[1,2],3,4]", "[1,[2,3],4]", "[1,2,3,4,[]]"])
def test_raggedness_that_simdjson_would_flatten_is_refused(nesting):
    body = padded(f'{{"inputs":[{{"name":"x","shape":[2,2],"datatype":"INT32","data":{nesting}}}]}}')
    assert "ragged" in error(LocalModel(Echo).send(body, JSON), 400)


def test_the_last_of_two_equal_keys_counts():
    body = padded('{"inputs":[{"name":"x","shape":[1],"datatype":"INT32","data":[1],"data":[2]}]}')
    assert data(LocalModel(Echo).send(body, JSON)) == [2]


def test_an_integer_beside_a_float_stays_exact():
    body = padded(f'{{"inputs":[{{"name":"x","shape":[2],"datatype":"INT64","data":[1.0,{2**53 + 1}]}}]}}')
    assert data(LocalModel(Echo).send(body, JSON)) == [1, 2**53 + 1]


@needs_simdjson
def test_an_array_longer_than_simdjson_counts():
    count = 2**24 + 5
    block = read_json(b"[" + b"1," * (count - 1) + b"7]", lazy=True)
    assert (len(block), block.numbers()[-1], math.prod(block.shape)) == (count, 7, count)
