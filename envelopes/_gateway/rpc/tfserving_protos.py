"""As much of TensorFlow's and TF-Serving's messages as Predict, GetModelMetadata and GetModelStatus need."""

from __future__ import annotations

from envelopes._gateway.rpc.protos import build

PREDICTION_SERVICE = "tensorflow.serving.PredictionService"
MODEL_SERVICE = "tensorflow.serving.ModelService"
SIGNATURES_TYPE_URL = "type.googleapis.com/tensorflow.serving.SignatureDefMap"

DATA_TYPES = {
    **{"DT_INVALID": 0, "DT_FLOAT": 1, "DT_DOUBLE": 2, "DT_INT32": 3, "DT_UINT8": 4, "DT_INT16": 5, "DT_INT8": 6},
    **{"DT_STRING": 7, "DT_INT64": 9, "DT_BOOL": 10, "DT_BFLOAT16": 14, "DT_UINT16": 17, "DT_HALF": 19},
    **{"DT_UINT32": 22, "DT_UINT64": 23},
}

messages = build(
    "tensorflow.serving",
    {
        "Version": "int64 value = 1",
        "Packed": "string type_url = 1; bytes value = 2",  # google.protobuf.Any
        "Dim": "int64 size = 1; string name = 2",
        "TensorShape": "repeated Dim dim = 2; bool unknown_rank = 3",
        "TensorProto": """
            DataType dtype = 1; TensorShape tensor_shape = 2; bytes tensor_content = 4; repeated float float_val = 5;
            repeated double double_val = 6; repeated int32 int_val = 7; repeated bytes string_val = 8;
            repeated int64 int64_val = 10; repeated bool bool_val = 11; repeated int32 half_val = 13;
            repeated uint32 uint32_val = 16; repeated uint64 uint64_val = 17""",
        "ModelSpec": "string name = 1; Version version = 2; string signature_name = 3; string version_label = 4",
        "PredictRequest": "ModelSpec model_spec = 1; map<TensorProto> inputs = 2; repeated string output_filter = 3",
        "PredictResponse": "map<TensorProto> outputs = 1; ModelSpec model_spec = 2",
        "TensorInfo": "string name = 1; DataType dtype = 2; TensorShape tensor_shape = 3",
        "SignatureDef": "map<TensorInfo> inputs = 1; map<TensorInfo> outputs = 2; string method_name = 3",
        "SignatureDefMap": "map<SignatureDef> signature_def = 1",
        "GetModelMetadataRequest": "ModelSpec model_spec = 1; repeated string metadata_field = 2",
        "GetModelMetadataResponse": "ModelSpec model_spec = 1; map<Packed> metadata = 2",
        "Status": "Code error_code = 1; string error_message = 2",
        "ModelVersionStatus": "int64 version = 1; State state = 2; Status status = 3",
        "GetModelStatusRequest": "ModelSpec model_spec = 1",
        "GetModelStatusResponse": "repeated ModelVersionStatus model_version_status = 1",
    },
    {
        "DataType": DATA_TYPES,
        "State": {"NO_STATE": 0, "LOADING": 20, "AVAILABLE": 30, "END": 50},
        "Code": {"OK": 0, "UNKNOWN": 2},
    },
)
