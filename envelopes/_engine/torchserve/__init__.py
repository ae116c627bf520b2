"""The Java engine: a TorchServe that we attach to, and may have started."""
