"""Multipart forms. tests/server has them through TorchServe's own frontend."""

import numpy as np
import pytest
from support.wire import Echo, error, form, npy, per_row, predicting

from envelopes import Schema
from envelopes.testing import LocalModel

SCHEMA = Schema(
    [{"name": "image", "datatype": "BYTES", "shape": [-1]}, {"name": "size", "datatype": "INT64", "shape": [-1]}]
)
SHOWS = LocalModel(predicting(lambda inputs, parameters: {**inputs, "told": [repr(parameters)]}, SCHEMA))
IMAGES = [("image", "image/png", b"first"), ("image", "image/png", b"second")]


@pytest.mark.parametrize(
    "sizes",
    [[("size", "", b"1"), ("size", "", b"2")], [("size", "", b"[1, 2]")], [("size", "x/y", npy(np.array([1, 2])))]],
)
def test_fields_are_inputs_by_name_and_the_rest_are_parameters(sizes):
    reply = form(SHOWS, [*IMAGES, *sizes, ("top", "", b"3"), ("zip", "", b"007")])
    assert reply.json() == {"image": ["first", "second"], "size": [1, 2], "told": [repr({"top": 3, "zip": "007"})]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (IMAGES, "'size' is missing"),
        ([*IMAGES, ("size", "", b"1.5")], "whole number"),
        ([*IMAGES, ("size", "", b"big")], "takes JSON"),
        ([*IMAGES, ("size", "", b"1"), ("mask", "image/png", b"")], "'mask' is unknown"),
    ],
)
def test_a_wrong_form_is_named(fields, cause):
    assert cause in error(form(SHOWS, fields), 400)


def test_one_field_named_data_is_still_the_body():
    assert form(LocalModel(Echo), [("data", "application/json", b'{"instances": [1]}')]).json() == {"predictions": [1]}


def test_an_input_named_data_takes_any_file():
    schema = Schema([{"name": "data", "datatype": "BYTES", "shape": [-1]}])
    model = LocalModel(predicting(lambda inputs, _: inputs, schema))
    assert form(model, [("data", "application/pdf", b"%PDF")]).json() == ["%PDF"]


def test_a_row_handler_is_not_left_with_the_last_of_two_files():
    model = LocalModel(per_row(lambda row: bytes(row["image"])))
    assert form(model, IMAGES[:1]).body == b"first"
    assert "2 fields named 'image'" in error(form(model, IMAGES), 400)
