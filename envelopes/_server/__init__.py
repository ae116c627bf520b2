"""`envelopes serve`: HTTP and gRPC on one data plane, in front of an engine."""
