"""grpcio's asyncio server with fixed answers and no model: the most that any Python gateway on it could reach."""

import sys
from typing import Any

import grpc
import uvloop
from tritonclient.grpc import service_pb2 as messages

_INPUT = {"name": "x", "datatype": "FP32", "shape": [-1, -1]}
_ANSWERS = {
    "ServerMetadata": messages.ServerMetadataResponse(name="bare"),
    "ModelMetadata": messages.ModelMetadataResponse(name="echo", inputs=[_INPUT]),
    "ModelConfig": messages.ModelConfigResponse(
        config={"name": "echo", "max_batch_size": 16, "input": [{"name": "x", "data_type": "TYPE_FP32", "dims": [-1]}]}
    ),
    "ModelInfer": messages.ModelInferResponse(model_name="echo"),
}


def _fixed(answer: bytes) -> Any:
    async def handle(request: bytes, context: Any) -> bytes:
        return answer

    return grpc.unary_unary_rpc_method_handler(handle)


async def _serve(port: str) -> None:
    server = grpc.aio.server()
    methods = {name: _fixed(answer.SerializeToString()) for name, answer in _ANSWERS.items()}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    print("listening", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1]))
