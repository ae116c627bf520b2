"""The hexadecimal messages were serialised by TensorFlow's own classes, so they pin our field numbers to theirs."""

import grpc
import numpy as np
import pytest

from envelopes import RequestError
from envelopes._protocols import protobuf
from envelopes._protocols.tfserving_grpc import read_inputs, write_output
from envelopes._tensors.settings import Settings

messages = protobuf.messages()
Code = grpc.StatusCode
FEATURES = {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": 1}, {"size": 3}]}, "float_val": [1, 2, 3]}


def call(channel, method, **fields):
    service = "ModelService" if method == "GetModelStatus" else "PredictionService"
    request = getattr(messages, f"{method}Request")(**fields).SerializeToString()
    answer = channel.unary_unary(f"/tensorflow.serving.{service}/{method}")(request, timeout=30)
    return getattr(messages, f"{method}Response").FromString(answer)


def proto(dtype, shape, **values):
    return messages.TensorProto(dtype=dtype, tensor_shape={"dim": [{"size": size} for size in shape]}, **values)


@pytest.mark.parametrize(
    ("serialised", "datatype", "values"),
    [
        ("080112081202080112020803220c0000803f0000000000004040", "FP32", [[1, 0, 3]]),
        ("0801120812020802120208022a040000803f", "FP32", [[1, 1], [1, 1]]),  # one value stands for four
        ("080e120812020801120208032206803f00004040", "BF16", [[1, 0, 3]]),
        ("080e12006a02807f", "BF16", 1),
        ("080612003a0101", "INT8", 1),
        ("081712008a010101", "UINT64", 1),
        ("080a120812020801120208035a03010001", "BOOL", [[True, False, True]]),
        ("080712081202080112020803420131420130420133", "BYTES", [[b"1", b"0", b"3"]]),
    ],
)
def test_tensorflows_tensors_are_read_and_written(serialised, datatype, values):
    (tensor,) = read_inputs({"x": messages.TensorProto.FromString(bytes.fromhex(serialised))}, Settings())
    written = messages.TensorProto()
    write_output(written, tensor, tensor.shape)
    for one in (tensor, *read_inputs({"x": written}, Settings())):
        assert (one.datatype, one.shape) == (datatype, np.shape(values))
        assert (one.numpy() == np.array(values, one.numpy().dtype)).all()


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (proto(8, [1]), "dtype, number 8"),
        (proto("DT_INT8", [1], int_val=[128]), "overflows INT8"),
        (proto("DT_FLOAT", [-1], float_val=[1]), "must be known"),
        (proto("DT_FLOAT", [1], float_val=[1, 2]), "does not go with its 2 values"),
        (proto("DT_FLOAT", [2], tensor_content=bytes(4)), "does not go with its 1 values"),
        (proto("DT_FLOAT", [2], int_val=[1, 2]), "does not go with its 0 values"),
        (proto("DT_FLOAT", [10**6, 10**6], float_val=[1]), "does not go with"),
        (proto("DT_FLOAT", [0, 2**62, 2**62]), "input 'x'"),
        (proto("DT_STRING", [1], tensor_content=b"a"), "string_val"),
        (proto("DT_STRING", [10**5], string_val=[bytes(10**5)]), "past the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faulty_tensors(tensor, words):
    with pytest.raises(RequestError, match=words):
        read_inputs({"x": tensor}, Settings())


@pytest.mark.server
def test_predict_with_a_version_and_an_output_filter(channel):
    spec = "1e0a0773616d706c6564120208091a0f73657276696e675f64656661756c74"
    request = (
        f"0a{spec}12260a086665617475726573121a080112081202080112020803220c0000803f00000040000040401a07646f75626c6564"
    )
    expected = f"0a250a07646f75626c6564121a0801120812020801120208032a0c00000040000080400000c04012{spec}"
    answer = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")(bytes.fromhex(request), timeout=30)
    assert answer.hex() == expected


@pytest.mark.server
@pytest.mark.parametrize("version", [None, {"value": 0}])
def test_no_version_or_version_0_is_the_default(channel, version):
    response = call(
        channel,
        "Predict",
        model_spec={"name": "sampled", "version": version},
        inputs={"features": messages.TensorProto(**FEATURES)},
    )
    assert response.model_spec.version.value == 10
    assert (response.outputs["total"].float_val, len(response.outputs["total"].tensor_shape.dim)) == ([6], 0)


@pytest.mark.server
def test_metadata_and_status(channel):
    response = call(channel, "GetModelMetadata", model_spec={"name": "sampled"}, metadata_field=["signature_def"])
    signatures = messages.SignatureDefMap.FromString(response.metadata["signature_def"].value)
    features = signatures.signature_def["serving_default"].inputs["features"]
    assert (features.dtype, [one.size for one in features.tensor_shape.dim]) == (1, [-1, 3])
    statuses = call(channel, "GetModelStatus", model_spec={"name": "sampled"}).model_version_status
    assert [(one.version, one.state) for one in statuses] == [(10, 30), (9, 30)]


@pytest.mark.server
@pytest.mark.parametrize(
    ("method", "spec", "fields", "code", "words"),
    [
        ("GetModelMetadata", {"name": "absent"}, {}, Code.NOT_FOUND, "'absent' is not found"),
        ("GetModelMetadata", {"name": "rows", "version": {"value": 2}}, {}, Code.NOT_FOUND, "no version '2'"),
        ("GetModelMetadata", {"name": "sampled"}, {}, Code.INVALID_ARGUMENT, "must name a metadata_field"),
        ("GetModelMetadata", {"name": "sampled"}, {"metadata_field": ["x"]}, Code.INVALID_ARGUMENT, "field 'x'"),
        ("Predict", {}, {}, Code.INVALID_ARGUMENT, "must have a name"),
        ("Predict", {"name": "sampled"}, {}, Code.INVALID_ARGUMENT, "one or more inputs"),
        ("Predict", {"name": "sampled", "signature_name": "s"}, {}, Code.INVALID_ARGUMENT, "signature 's'"),
        ("Predict", {"name": "sampled", "version_label": "stable"}, {}, Code.INVALID_ARGUMENT, "label 'stable'"),
        ("Predict", {"name": "sampled"}, {"inputs": {"x": FEATURES}}, Code.INVALID_ARGUMENT, "expects 'features'"),
    ],
)
def test_each_fault_has_its_own_error(channel, method, spec, fields, code, words):
    with pytest.raises(grpc.RpcError) as caught:
        call(channel, method, model_spec=spec, **fields)
    assert (caught.value.code(), words in caught.value.details()) == (code, True), caught.value.details()
