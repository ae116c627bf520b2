"""What runs models for the gateway: the interface, the native engine, and TorchServe's Java frontend."""
