"""The part that runs inside a TorchServe worker: batching, handler calls and fault isolation."""
