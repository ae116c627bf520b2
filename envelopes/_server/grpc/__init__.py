"""gRPC: `http2` carries each `rpc`, and `services` and `inference` answer it."""
