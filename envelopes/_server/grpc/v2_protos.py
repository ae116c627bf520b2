"""The Open Inference Protocol's messages, with as much of Triton's ModelConfig and streaming as we answer."""

from __future__ import annotations

from envelopes._server.grpc.protos import messages_in

SERVICE = "inference.GRPCInferenceService"

messages = messages_in("inference.proto", "model_config.proto")
