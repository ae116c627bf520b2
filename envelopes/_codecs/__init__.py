"""One codec for each wire format, usable from either end."""
