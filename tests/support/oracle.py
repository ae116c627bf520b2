"""What must hold for any bytes at all. The property tests and the fuzzer both check it."""

from unittest import mock

from envelopes import Schema
from envelopes._tensors import json_reader
from envelopes.testing import LocalModel
from support.wire import Echo, per_row

_COLUMNS = [
    {"name": name, "datatype": datatype, "shape": [-1]}
    for name, datatype in [("a", "INT8"), ("b", "FP32"), ("c", "BYTES")]
]
_MATRIX = [{"name": "x", "datatype": "FP16", "shape": [-1, 2]}]
_SMALL = {"max_request_bytes": 1 << 20, "max_rows": 2000}


class _Documents(Echo):
    schema = Schema.from_samples({"query": {"a": 1}}, {"query": {"a": 1}})


def models():
    def echo_row(row):
        return row.get("data", repr(row)) if isinstance(row, dict) and "name" in row else repr(row)

    rows = [
        LocalModel(per_row(echo_row), dialect, config={"envelope": _SMALL})
        for dialect in ("oip", "tfserving", "sagemaker")
    ]
    schemas = [{}, {"inputs": _COLUMNS, "outputs": _COLUMNS}, {"inputs": _MATRIX}]
    return [*(LocalModel(Echo, config={"envelope": _SMALL | one}) for one in schemas), LocalModel(_Documents), *rows]


def check(model, request):
    """The caller is never told of a server fault, and simdjson changes nothing that `json.loads` would answer."""
    request = request._replace(id="fixed")
    with mock.patch.object(json_reader, "simdjson", None):
        reference = model.send(request)
    assert reference.status in (200, 400, 406, 413, 415), reference
    for lazy_bytes in (0, 1 << 30):
        with mock.patch.object(json_reader, "LAZY_BYTES", lazy_bytes):
            fast = model.send(request)
        assert fast == reference, (fast, reference)
    return reference
