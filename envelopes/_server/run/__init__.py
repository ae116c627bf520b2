"""`envelopes serve`: reads the store and the settings, and runs an engine behind the gateway."""
