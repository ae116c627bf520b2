"""The engine that is TorchServe's Java frontend, started by us or attached to."""
