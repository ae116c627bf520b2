"""Starts and supervises TorchServe and the gateway, for `envelopes serve`."""
