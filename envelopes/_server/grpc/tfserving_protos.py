"""As much of TensorFlow's and TF-Serving's messages as Predict, GetModelMetadata and GetModelStatus need."""

from __future__ import annotations

from envelopes._server.grpc.protos import POOL, messages_in

PREDICTION_SERVICE = "tensorflow.serving.PredictionService"
MODEL_SERVICE = "tensorflow.serving.ModelService"
SIGNATURES_TYPE_URL = "type.googleapis.com/tensorflow.serving.SignatureDefMap"

DATA_TYPES: dict[str, int] = {one.name: one.number for one in POOL.FindEnumTypeByName("tensorflow.DataType").values}

messages = messages_in("tensorflow.proto", "tensorflow_serving.proto")
