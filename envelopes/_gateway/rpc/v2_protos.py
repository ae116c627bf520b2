"""The Open Inference Protocol's messages, with as much of Triton's ModelConfig and streaming as we answer."""

from __future__ import annotations

from envelopes._gateway.rpc.protos import build

SERVICE = "inference.GRPCInferenceService"

_TRITON_TYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"

messages = build(
    "inference",
    {
        "Empty": "",
        "ModelRequest": "string name = 1; string version = 2",
        "ServerLiveResponse": "bool live = 1",
        "ReadyResponse": "bool ready = 1",
        "ServerMetadataResponse": "string name = 1; string version = 2; repeated string extensions = 3",
        "TensorMetadata": "string name = 1; string datatype = 2; repeated int64 shape = 3",
        "ModelMetadataResponse": """
            string name = 1; repeated string versions = 2; string platform = 3;
            repeated TensorMetadata inputs = 4; repeated TensorMetadata outputs = 5""",
        "InferParameter": """
            oneof choice bool bool_param = 1; oneof choice int64 int64_param = 2; oneof choice string string_param = 3;
            oneof choice double double_param = 4; oneof choice uint64 uint64_param = 5""",
        "InferTensorContents": """
            repeated bool bool_contents = 1; repeated int32 int_contents = 2; repeated int64 int64_contents = 3;
            repeated uint32 uint_contents = 4; repeated uint64 uint64_contents = 5; repeated float fp32_contents = 6;
            repeated double fp64_contents = 7; repeated bytes bytes_contents = 8""",
        "InferTensor": """
            string name = 1; string datatype = 2; repeated int64 shape = 3; map<InferParameter> parameters = 4;
            InferTensorContents contents = 5""",
        "InferRequestedOutput": "string name = 1; map<InferParameter> parameters = 2",
        "ModelInferRequest": """
            string model_name = 1; string model_version = 2; string id = 3; map<InferParameter> parameters = 4;
            repeated InferTensor inputs = 5; repeated InferRequestedOutput outputs = 6;
            repeated bytes raw_input_contents = 7""",
        "ModelInferResponse": """
            string model_name = 1; string model_version = 2; string id = 3; map<InferParameter> parameters = 4;
            repeated InferTensor outputs = 5; repeated bytes raw_output_contents = 6""",
        "ModelStreamInferResponse": "string error_message = 1; ModelInferResponse infer_response = 2",
        "Reshape": "repeated int64 shape = 1",
        "ModelInput": "string name = 1; DataType data_type = 2; repeated int64 dims = 4; Reshape reshape = 5",
        "ModelOutput": "string name = 1; DataType data_type = 2; repeated int64 dims = 3; Reshape reshape = 5",
        "ModelConfig": """
            string name = 1; string platform = 2; int32 max_batch_size = 4;
            repeated ModelInput input = 5; repeated ModelOutput output = 6""",
        "ModelConfigResponse": "ModelConfig config = 1",
    },
    {"DataType": {f"TYPE_{name}": number for number, name in enumerate(_TRITON_TYPES.split())}},
)
