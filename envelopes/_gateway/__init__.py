"""The full protocols, over REST and gRPC, in front of one TorchServe."""
