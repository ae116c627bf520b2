"""Hypothesis strategies for tensors and for JSON, sound and faulty."""

import json

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from envelopes._tensors.datatypes import DTYPES

datatypes = st.sampled_from(list(DTYPES))
shapes = arrays.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=3)


@st.composite
def array_of(draw, datatype, shape, finite=False):
    count = int(np.prod(shape))
    if datatype == "BYTES":
        array = np.empty(count, object)
        array[:] = draw(
            st.lists(st.binary(max_size=5) | st.text(max_size=4).map(str.encode), min_size=count, max_size=count)
        )
    elif datatype == "BOOL":
        array = draw(arrays.arrays(bool, count))
    else:
        size = count * DTYPES[datatype].itemsize
        array = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), DTYPES[datatype]).copy()
        if finite:
            with np.errstate(invalid="ignore"):
                array[~np.isfinite(array)] = 0
    return array.reshape(shape)


def any_arrays(finite=False):
    return st.tuples(datatypes, shapes).flatmap(lambda drawn: array_of(*drawn, finite))


_EDGE_INTEGERS = [255, 256, -129, 2**24 + 1, 2**31, 2**53 + 1, 2**60 + 2**36 + 1, 2**63, 2**64, -(2**63) - 1, 10**400]
_EDGE_FLOATS = [-0.0, 1.0, 65504.0, 65520.0, 2.0**53, 1e18, 1e39, 3.4028235e38, 3.4028235677973366e38, 1e-320]
edge_numbers = st.sampled_from([*_EDGE_INTEGERS, 2**63 - 1, 2**64 - 1, *_EDGE_FLOATS])
numbers = st.integers(-3, 300) | st.floats() | edge_numbers
scalars = numbers | st.none() | st.booleans() | st.text('a[]\\"\0é\ud800', max_size=3)
json_values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["a", "b64", "a\0b", "["]), inner),
    max_leaves=12,
)


@st.composite
def nearly_regular_data(draw):
    """A shape, and nested numbers for it, in which one place may hold anything."""
    shape = draw(arrays.array_shapes(min_dims=1, max_dims=3, min_side=1, max_side=3))
    leaves = draw(st.sampled_from([st.integers(0, 100), st.floats(-9, 9), numbers]))

    def nested(sizes):
        return [nested(sizes[1:]) for _ in range(sizes[0])] if sizes else draw(leaves)

    data = nested(shape)
    if draw(st.booleans()):
        parent = data
        for _ in range(draw(st.integers(0, len(shape) - 1))):
            parent = parent[draw(st.integers(0, len(parent) - 1))]
        parent[draw(st.integers(0, len(parent) - 1))] = draw(json_values)
    return list(shape), data


@st.composite
def json_bodies(draw):
    """Request bodies in every JSON dialect, some with a few bytes changed."""
    shape, data = draw(nearly_regular_data())
    tensor = {"name": "x", "shape": shape, "datatype": draw(datatypes), "data": data}
    extra = draw(
        st.dictionaries(st.sampled_from(["id", "parameters", "outputs", "shape", "other"]), json_values, max_size=1)
    )
    forms = [
        {"inputs": [tensor], **extra},
        {"inputs": [{**tensor, **extra}]},
        {"instances": data, **extra},
        {"inputs": {"x": data}},
        data,
    ]
    body = json.dumps(draw(st.sampled_from(forms))).encode()
    if draw(st.integers(0, 4)) == 0:
        at = draw(st.integers(0, len(body)))
        body = (
            body[:at]
            + draw(st.sampled_from([b"", b"[", b"]", b",", b'"', b"-", b"0", b"e9", b"\xff", b'"data":1,']))
            + body[at + draw(st.integers(0, 1)) :]
        )
    return body
