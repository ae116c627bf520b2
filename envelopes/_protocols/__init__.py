"""Each wire format in both directions, and what each protocol makes of a request. No I/O, no `ts`, no `torch`."""
