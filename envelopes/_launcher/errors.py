"""The one error that `envelopes serve` shows."""


class LaunchError(Exception):
    """The server cannot start or go on. The text is one line that says what to do."""
