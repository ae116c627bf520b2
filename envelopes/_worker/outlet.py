"""Where a batch's answers go when it runs under our own host rather than under TorchServe's frontend.

TorchServe hears of a batch only when all of it is done. A host can be told more: which requests each call of the
handler is for, and each answer as soon as it is ready. It can also say that a caller has gone.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from envelopes._tensors.messages import Reply
from envelopes._tensors.torchserve_errors import torchserve_error

if TYPE_CHECKING:
    from envelopes._worker.host import HostedRequest


class CallerLeft(ConnectionError):
    """Stops a handler that streams to callers who have all gone."""


class Outlet:
    """As it stands, it keeps each request's chunks and reply on the request."""

    def begin_call(self, requests: Sequence[HostedRequest]) -> None:
        """A request of several rows may be there several times."""

    def end_call(self, requests: Sequence[HostedRequest], error: BaseException | None) -> None: ...

    def has_left(self, request: HostedRequest) -> bool:
        return False

    def send_chunk(self, request: HostedRequest, chunk: Reply) -> None:
        request.chunks.append(chunk.body)

    async def wait_for_reader(self, request: HostedRequest) -> None:
        """A stream on an event loop waits here before each chunk, so `send_chunk` must not block for it."""

    def send_reply(self, request: HostedRequest, reply: Reply) -> None: ...

    def on_escape(self, error: Exception) -> None:
        """The handler's entry point has raised, and so its whole batch is about to fail."""


class HostSocket:
    """Stands in for TorchServe's socket as `context.cl_socket`, and reads the frames that handlers stream to it."""

    __slots__ = ("_requests", "is_direct", "outlet")

    def __init__(self, outlet: Outlet, requests: Sequence[HostedRequest], is_direct: bool) -> None:
        self.outlet = outlet
        self.is_direct = is_direct  # no code of the user's stands between the envelope and the host
        self._requests = requests

    def sendall(self, frame: bytes, in_call: Sequence[HostedRequest] | None = None) -> None:
        """Stops the handler once nobody in its call listens, whomever this frame is for."""
        by_id = {request.id: request for request in self._requests}
        heard = False
        for request_id, chunk, is_chunk in _read_frame(frame):
            request = by_id[request_id]
            if self._listens(request):
                heard = True
                if is_chunk:
                    self.outlet.send_chunk(request, chunk)
                else:
                    request.settle(chunk, self.outlet)
        if not (heard or any(map(self._listens, in_call or self._requests))):
            raise CallerLeft

    def _listens(self, request: HostedRequest) -> bool:
        return request.reply is None and not self.outlet.has_left(request)


def direct_outlet(context: Any) -> Outlet | None:
    """The outlet to which an envelope may report its calls and answers itself, if there is one."""
    socket = getattr(context, "cl_socket", None)
    return socket.outlet if type(socket) is HostSocket and socket.is_direct else None


def _read_frame(frame: bytes) -> Iterator[tuple[str, Reply, bool]]:
    """A response in TorchServe's worker protocol. One whose own status is an error ends its requests."""
    stream = io.BytesIO(frame)

    def number() -> int:
        return int(struct.unpack("!i", stream.read(4))[0])

    def text() -> str:
        return stream.read(number()).decode()

    batch_status, message = number(), text()
    while (length := number()) >= 0:
        request_id, _, status, _ = stream.read(length).decode(), text(), number(), text()
        headers = {text(): text() for _ in range(number())}
        chunk = Reply(stream.read(number()), headers, status)
        yield request_id, chunk if batch_status == 200 else torchserve_error(batch_status, message), batch_status == 200
