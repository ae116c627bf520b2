"""Driven by tritonclient's own stubs, which also shows that they load beside ours."""

import asyncio
import json
import queue
import shutil
import subprocess

import grpc
import numpy as np
import pytest
import requests
import tritonclient.grpc as triton
from google.protobuf.descriptor_pool import DescriptorPool
from support.gateway import gateway
from support.rig import HANDLERS, archive
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc
from tritonclient.utils import triton_to_np_dtype

from envelopes._protocols import protobuf
from envelopes._server.grpc.services import METHODS

pytestmark = pytest.mark.server

Code = grpc.StatusCode
messages = protobuf.messages()


@pytest.fixture
def client(served):
    with triton.InferenceServerClient(served.grpc) as opened:
        yield opened


@pytest.fixture
def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


def tensor(name, array, datatype):
    return triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array)


def typed(datatype, field, values, model="tokens", name="x", raw=(), **fields):
    request = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=raw, **fields)
    getattr(request.inputs.add(name=name, datatype=datatype, shape=[len(values)]).contents, field).extend(values)
    return request


def test_our_messages_and_tritons_read_each_other():
    theirs = typed("INT32", "int_contents", [1], id="a")
    theirs.parameters["p"].double_param = 0.5
    ours = messages.ModelInferRequest.FromString(theirs.SerializeToString())
    ours.DiscardUnknownFields()
    assert service_pb2.ModelInferRequest.FromString(ours.SerializeToString()) == theirs
    types = messages.ModelInput.DESCRIPTOR.fields_by_name["data_type"].enum_type.values
    assert {one.name: one.number for one in types} == dict(model_config_pb2.DataType.items())


def test_health_and_metadata(client):
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("sampled", "9")) == (True,) * 3
    assert not client.is_model_ready("absent")
    assert "binary_tensor_data" in client.get_server_metadata().extensions
    metadata = client.get_model_metadata("sampled")
    assert (metadata.versions, metadata.inputs[0].shape) == (["9.0", "10"], [-1, 3])
    config = client.get_model_config("sampled").config
    assert (config.input[0].data_type, config.input[0].dims) == (model_config_pb2.TYPE_FP32, [-1, 3])
    assert (config.output[0].dims, config.output[1].HasField("reshape")) == ([-1, 3], True)


@pytest.mark.parametrize("datatype", ["BOOL", "UINT8", "INT16", "UINT64", "FP16", "FP64"])
def test_raw_contents_are_answered_raw(client, datatype):
    array = np.arange(6).reshape(2, 3).astype(triton_to_np_dtype(datatype))
    result = client.infer("tokens", [tensor("x", array, datatype)], request_id="mine")
    assert (result.get_response().id, result.get_response().raw_output_contents) == ("mine", [array.tobytes()])
    assert np.array_equal(result.as_numpy("x"), array)


@pytest.mark.parametrize("length", [3, 3000, 30_000])
@pytest.mark.parametrize("names", ["x", "xy"])
def test_requests_that_differ_only_in_ids_and_numbers_get_their_own(stub, length, names):
    def ask(number):
        raw = [(np.arange(length, dtype="int32") + number + ord(name)).tobytes() for name in names]
        inputs = [{"name": name, "datatype": "INT32", "shape": [1, length]} for name in names]
        sent = service_pb2.ModelInferRequest(
            model_name="tokens", id=f"é{number}", inputs=inputs, raw_input_contents=raw
        )
        return sent, stub.ModelInfer.future(sent, timeout=30)

    for sent, call in [ask(number) for number in range(30)]:
        response = call.result()
        assert (response.id, response.raw_output_contents) == (sent.id, sent.raw_input_contents)
        assert [(one.name, one.shape) for one in response.outputs] == [(name, [1, length]) for name in names]


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_a_compressed_request(client, compression):
    array = np.arange(200_000, dtype="int32").reshape(1, -1)
    result = client.infer("tokens", [tensor("x", array, "INT32")], compression_algorithm=compression)
    assert np.array_equal(result.as_numpy("x"), array)


def test_a_message_past_grpcs_own_default_limit(client):
    array = np.arange(3_000_000, dtype="float32").reshape(3, -1)
    assert np.array_equal(client.infer("tokens", [tensor("x", array, "FP32")]).as_numpy("x"), array)


@pytest.mark.parametrize(
    ("datatype", "field", "values"),
    [
        ("BOOL", "bool_contents", [True, False]),
        ("INT8", "int_contents", [-128, 127]),
        ("INT64", "int64_contents", [-(2**63), 2**63 - 1]),
        ("UINT16", "uint_contents", [65535]),
        ("UINT32", "uint_contents", [2**32 - 1]),
        ("UINT64", "uint64_contents", [2**64 - 1]),
        ("FP32", "fp32_contents", [0.5, float("inf")]),
        ("FP64", "fp64_contents", [0.1]),
        ("FP32", "fp32_contents", []),
        ("BYTES", "bytes_contents", [b"\xff\x00", b""]),
    ],
)
def test_typed_contents_are_answered_typed(stub, datatype, field, values):
    response = stub.ModelInfer(typed(datatype, field, values), timeout=30)
    (output,) = response.outputs
    assert (output.datatype, getattr(output.contents, field), response.raw_output_contents) == (datatype, values, [])


def test_versions_output_selection_and_classification(client):
    features = tensor("features", np.array([[1, 3, 2]], "float32"), "FP32")
    result = client.infer("sampled", [features], "9", [triton.InferRequestedOutput("doubled", class_count=1)])
    assert (result.get_response().model_version, len(result.get_response().outputs)) == ("9.0", 1)
    assert result.as_numpy("doubled").item().endswith(b":1")


def test_parameters_reach_the_handler(client):
    parameters = {"a": 1, "b": "two", "c": True}
    result = client.infer("rows", [tensor("x", np.ones(1, "int32"), "INT32")], parameters=parameters)
    assert b'"parameters":{' in result.as_numpy("x").item()
    assert all(text in result.as_numpy("x").item() for text in (b'"a":1', b'"b":"two"', b'"c":true'))


def test_the_flag_that_tritons_cpp_client_always_sends_does_not(stub):
    request = typed("INT32", "int_contents", [1], "rows")
    request.parameters["triton_enable_empty_final_response"].bool_param = False
    request.parameters["a"].int64_param = 1
    assert b'"parameters":{"a":1}' in stub.ModelInfer(request, timeout=30).outputs[0].contents.bytes_contents[0]


def test_a_handler_sees_the_callers_authorization_and_not_torchserves_token(client):
    result = client.infer("rows", [tensor("x", np.ones(1, "int32"), "INT32")], headers={"authorization": "mine"})
    assert set(json.loads(result.as_numpy("x").item())["authorizations"]) == {"mine"}


def test_metadata_travels_as_headers_both_ways(stub):
    request = typed("BYTES", "bytes_contents", [b"traceparent"], "rows", "header")
    metadata = [("traceparent", "00-ab"), ("x-request-id", "mine"), ("blob-bin", b"\xff"), ("describe", "True")]
    response, call = stub.ModelInfer.with_call(request, metadata=metadata, timeout=30)
    assert response.outputs[0].contents.bytes_contents == [b"00-ab"]
    assert dict(call.trailing_metadata()) == {"traceparent": "00-ab", "x-request-id": "mine", "x-seen": "yes"}


@pytest.mark.parametrize(
    ("request_", "code", "words"),
    [
        (typed("INT32", "int_contents", [1], "absent"), Code.NOT_FOUND, "'absent'"),
        (typed("INT32", "int_contents", [1], "tokens/1.0"), Code.NOT_FOUND, "not found"),
        (typed("INT32", "int_contents", [1], model_version="7"), Code.NOT_FOUND, "no version '7'"),
        (typed("UINT8", "uint_contents", [300]), Code.INVALID_ARGUMENT, "300, overflows UINT8"),
        (typed("INT32", "fp32_contents", [1]), Code.INVALID_ARGUMENT, "go in int_contents"),
        (typed("FP16", "fp32_contents", [1]), Code.INVALID_ARGUMENT, "raw_input_contents"),
        (typed("INT32", "int_contents", [1], raw=[bytes(4)]), Code.INVALID_ARGUMENT, "cannot go with"),
        (typed("INT32", "int_contents", [], raw=[b"", b""]), Code.INVALID_ARGUMENT, "2 raw_input_contents"),
        (typed("INT32", "int_contents", [], raw=[bytes(4)]), Code.INVALID_ARGUMENT, "needs 0 elements"),
        (service_pb2.ModelInferRequest(model_name="tokens"), Code.INVALID_ARGUMENT, "one or more tensors"),
        (typed("INT32", "int_contents", [-4]), Code.INVALID_ARGUMENT, "refused"),
        (typed("INT32", "int_contents", [-13]), Code.INTERNAL, "ValueError"),
        (typed("INT32", "int_contents", [], raw=[bytes(17 << 20)]), Code.RESOURCE_EXHAUSTED, "--max-bytes"),
        (typed("INT32", "int_contents", [17 << 20], "rows", "large"), Code.RESOURCE_EXHAUSTED, "a reply of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(stub, request_, code, words):
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(request_, timeout=30)
    assert (caught.value.code(), words in caught.value.details()) == (code, True), caught.value.details()


def test_bytes_that_are_no_message(channel):
    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff", timeout=30)
    assert caught.value.code() == Code.INVALID_ARGUMENT


def test_a_stream_gets_each_chunk_at_once_and_outlives_an_error(client, hold):
    received = queue.Queue()
    client.start_stream(lambda result, error: received.put(result or error))
    streaming = tensor("stream", np.array([str(hold.folder).encode()], object), "BYTES")
    client.async_stream_infer("absent", [streaming])
    client.async_stream_infer("rows", [streaming], request_id="mine")
    assert "not found" in received.get(timeout=30).message()
    assert received.get(timeout=30).as_numpy("chunk").tolist() == [b"first "]
    hold.release()
    last = received.get(timeout=30)
    assert (last.get_response().id, last.as_numpy("stream").tolist()) == ("mine", [b"released"])
    assert last.get_response().parameters["triton_final_response"].bool_param
    client.stop_stream()


def streamed(stub, name, value):
    """Each response's error or first element, and whether it is marked as the last."""
    return [
        (
            one.error_message or one.infer_response.outputs[0].contents.bytes_contents[0],
            one.infer_response.parameters["triton_final_response"].bool_param,
        )
        for one in stub.ModelStreamInfer(iter([typed("BYTES", "bytes_contents", [value], "rows", name)]), timeout=30)
    ]


@pytest.mark.parametrize(
    "chunk",
    [
        b'{"error": "only a warning"}',
        b'{"id":"a","model_name":"m","outputs":[{"name":"x","shape":[1],"datatype":"BYTES","data":["a"]}]}',
        b'{"id":"a","choices":[]}',
    ],
)
def test_a_chunk_that_looks_like_the_last_does_not_end_a_stream(stub, chunk):
    assert streamed(stub, "echoes", chunk) == [(chunk, False), (b"done", True)]


def test_a_failure_after_a_chunk_is_the_streams_last_word(stub):
    first, (error, is_last) = streamed(stub, "breaks", b"x")
    assert (first, error.split()[0], is_last) == ((b"first ", False), "RuntimeError", True)


def test_a_unary_call_to_a_streaming_handler_says_what_to_use(stub, hold):
    with pytest.raises(grpc.RpcError, match="ModelStreamInfer"):
        stub.ModelInfer(typed("BYTES", "bytes_contents", [bytes(hold.folder)], "rows", "stream"), timeout=30)


def health(channel, service):
    check = channel.unary_unary("/grpc.health.v1.Health/Check")
    return check(messages.HealthCheckRequest(service=service).SerializeToString(), timeout=30)


def test_the_standard_health_service(channel):
    assert {health(channel, name) for name in ("", "liveness", "inference.GRPCInferenceService")} == {b"\x08\x01"}
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        health(channel, "absent")


def test_reflection_describes_every_service_that_it_lists(channel):
    def ask(**question):
        call = channel.stream_stream("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
        (answer,) = call(iter([messages.ServerReflectionRequest(**question).SerializeToString()]), timeout=30)
        return messages.ServerReflectionResponse.FromString(answer)

    names = [one.name for one in ask(list_services="").list_services_response.service]
    assert {"inference.GRPCInferenceService", "tensorflow.serving.PredictionService"} < set(names)
    for name in names:
        pool = DescriptorPool()
        for file in reversed(ask(file_containing_symbol=name).file_descriptor_response.file_descriptor_proto):
            pool.AddSerializedFile(file)
        for method in pool.FindServiceByName(name).methods:
            assert f"/{name}/{method.name}".encode() in METHODS
    assert ask(file_containing_symbol="absent").error_response.error_code == Code.NOT_FOUND.value[0]


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_needs_no_proto_file(served):
    def run(*arguments):
        return subprocess.run(["grpcurl", "-plaintext", *arguments], capture_output=True, check=True, text=True).stdout

    sent = {"model_name": "tokens", "inputs": [{"name": "x", "datatype": "FP32", "shape": [1]}]}
    sent["inputs"][0]["contents"] = {"fp32_contents": [1.5]}
    answer = json.loads(run("-d", json.dumps(sent), served.grpc, "inference.GRPCInferenceService/ModelInfer"))
    assert answer["outputs"][0]["contents"] == {"fp32Contents": [1.5]}
    assert json.loads(run(served.grpc, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    assert "rpc Predict" in run(served.grpc, "describe")


def test_a_burst_a_streams_batches_and_a_stop(tmp_path):
    config = {"batchSize": 50, "maxBatchDelay": 500, "jobQueueSize": 10_000}
    archive(tmp_path, "tokens", HANDLERS / "probe_tensors.py", config)
    sent = [typed("INT32", "int_contents", [number]) for number in range(5000)]
    for request in sent:
        request.inputs[0].shape.append(1)

    async def burst(address):
        async with grpc.aio.insecure_channel(address) as channel:
            infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
            return await asyncio.gather(*[infer(request, timeout=100) for request in sent])

    with gateway(tmp_path) as served, grpc.insecure_channel(served.grpc) as channel:
        assert [one.outputs[0].contents.int_contents[0] for one in asyncio.run(burst(served.grpc))] == list(range(5000))
        outgoing = queue.Queue()
        for request in sent[:50]:
            outgoing.put(request)
        before = batched(served)
        responses = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter(outgoing.get, None))
        assert [next(responses).infer_response.outputs[0].contents.int_contents[0] for _ in range(50)] == [*range(50)]
        assert batched(served) - before == 50 * 50
        watched = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", timeout=30)
        assert next(watched) == b"\x08\x01"
        served.process.terminate()
        assert next(watched) == b"\x08\x02"
        assert served.process.wait(15) == 0
        with pytest.raises(grpc.RpcError, match="shutting down"):
            next(responses)
        outgoing.put(None)


def batched(served):
    """The sum, over all requests, of the size of the call in which each ran."""
    lines = requests.get(f"{served.url}/metrics", timeout=30).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("envelopes_batch_size_sum"))
