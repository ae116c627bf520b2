"""Values and pure functions that every other layer builds on. No I/O, no `ts`, no `torch`."""
