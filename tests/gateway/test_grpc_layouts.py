"""A protobuf request gets the same reply by a layout as by the long way, through the codec."""

import numpy as np
import pytest
from support.wire import predicting

from envelopes import Envelope, Outputs
from envelopes._protocols import protobuf, v2_grpc
from envelopes._worker.call import Frontend, WorkerCall
from envelopes.testing import LocalModel

RESULTS = {
    "echo": lambda x: {"x": x},
    "two": lambda x: {"b": x > 1, "x": x.astype("float16")},
    "strided": lambda x: {"x": x[:, ::2]},
    "parameters": lambda x: Outputs({"x": x}, {"k": 1}),
    "shape by value": lambda x: {"x": x[:, : 1 + int(x[0, 0]) % 2].copy()},
}
ASKED = [
    {},
    {"outputs": [{"name": "x"}]},
    {"outputs": [{"name": "x", "parameters": {"classification": {"int64_param": 1}}}]},
    {"parameters": {"k": {"int64_param": 1}}},
]


class LongWay(Envelope):
    def format_output(self, outputs, request):
        return super().format_output(outputs, request)


def replies(model, bodies):
    calls = [WorkerCall(f"call-{n}", {}, v2_grpc.MEDIA_TYPE, bytearray(body)) for n, body in enumerate(bodies)]
    for call in calls:
        call.dialect = v2_grpc.NAME
    model._host.run(calls, Frontend())
    return [call.reply for call in calls], sum(call.layout is not None for call in calls)


@pytest.mark.parametrize("result", RESULTS)
@pytest.mark.parametrize("length", [4, 3000])
def test_both_ways_agree(result, length):
    handler = predicting(lambda inputs, parameters: RESULTS[result](inputs["x"] + parameters.get("k", 0)))
    short, long = LocalModel(handler), LocalModel(handler, LongWay)
    for asked in ASKED:
        bodies = [
            protobuf.messages()
            .ModelInferRequest(
                id=str(number) * (number % 3 > 0),
                inputs=[{"name": "x", "datatype": "FP32", "shape": [1, length]}],
                raw_input_contents=[np.arange(number, number + length - (number == 7), dtype="float32").tobytes()],
                **asked,
            )
            .SerializeToString()
            for number in range(10)
        ]
        (quick, by_layout), (expected, by_none) = replies(short, bodies), replies(long, bodies)
        assert (quick, by_layout, by_none) == (expected, 8, 0)
        assert [reply.status for reply in quick] == [200] * 7 + [400] + [200] * 2
