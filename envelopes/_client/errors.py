"""What a call to a server raises."""

from __future__ import annotations


class ClientError(Exception):
    """`status` and `message` are the server's. `status` is None if no answer came, and `message` then says why."""

    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return self.message if self.status is None else f"the server answered {self.status}: {self.message}"


class TimedOut(ClientError):
    """The server took longer than the client's timeout."""


class CertificateError(ClientError):
    """One side does not trust the other's certificate, which no waiting will mend."""
