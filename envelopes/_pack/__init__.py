"""`envelopes pack`: makes an archive of a model."""
