"""One HTTP/2 connection. libnghttp2 speaks the protocol, and no other module knows its binding, `ngh2`."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any, Callable, Protocol

import ngh2

from envelopes._server.http.connection import unsent_bytes

Headers = Sequence[tuple[bytes, bytes]]
UniqueHeader = ngh2.NeverIndexedHeader  # kept out of the table of headers that repeat

MOST_STREAMS = 1024  # a client keeps further calls in line by itself
MOST_HEADER_BYTES = 1 << 14
WINDOW_BYTES = 1 << 18  # what a stream may send before we have asked for it, at the least
PIECE_BYTES = 1 << 18  # of a long message, how much is handed over for sending at a time

_WIDE_WINDOW_BYTES, _MOST_WIDE_STREAMS = 1 << 21, 16
_MOST_QUEUED_BYTES = 1 << 20  # of the messages that are handed over whole, and so are not charged
_PING_AFTER_SECONDS, _PING_ANSWER_SECONDS = 30, 20
_LEAST_PROGRESS_BYTES = 64  # TLS adds bytes of its own, and hides some, so the count of those delivered is rough
_SETTINGS = {
    ngh2.Setting.MAX_CONCURRENT_STREAMS: MOST_STREAMS,
    ngh2.Setting.INITIAL_WINDOW_SIZE: WINDOW_BYTES,
    ngh2.Setting.MAX_FRAME_SIZE: 1 << 16,
}
_CONFIGURATION = ngh2.Configuration(
    auto_window_update=False,
    # Past this the connection ends. Between the two limits only the call is refused.
    max_inbound_header_list_size=8 * MOST_HEADER_BYTES,
    # At once, and a second. An honest caller resets a stream whenever a deadline passes.
    stream_reset_rate_limit=(10 * MOST_STREAMS, MOST_STREAMS),
)
# So that streams which wait for room never hold up the others. Their own windows are the bound.
_CONNECTION_WINDOW_BYTES = 2**31 - 1


class Receiver(Protocol):
    """Whoever answers one stream."""

    def open(self, headers: Headers) -> None: ...

    def receive(self, data: bytes, is_end: bool) -> None:
        """All data must be given to `Connection.acknowledge` in the end."""

    def tick(self, has_heard: bool, has_sent: bool) -> None:
        """Once a second, with whether the connection has moved in each direction."""

    def stop(self) -> None:
        """The server is stopping, so it must wait for nothing more from its caller."""

    def close(self) -> None:
        """The stream is gone, answered or not."""


class Connection(asyncio.Protocol):
    """What is sent during one turn of the loop leaves in one write."""

    def __init__(self, connections: set[Connection], accept: Callable[[Connection, int], Receiver]) -> None:
        self.loop = asyncio.get_running_loop()
        self.transport: Any = None
        self.peer: str | None = None
        self._connections = connections
        self._accept = accept
        self._http2 = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self._streams: dict[int, Receiver] = {}
        self._writers: dict[int, asyncio.Future[None]] = {}  # by stream, those who wait to send more
        self._is_open = self._is_writable = True
        self._is_flush_due = self._has_greeted = self._has_heard = self._is_wide = False
        self._silent_seconds = self._idle_seconds = 0
        self._written = self._delivered = 0

    def start_response(self, stream: int, headers: Headers, is_end: bool = False) -> None:
        self._send(self._http2.send_response, stream, headers, end_stream=is_end)

    def send(self, stream: int, data: bytes | memoryview) -> None:
        self._send(self._http2.send_data, stream, data)

    def end_response(self, stream: int, trailers: Headers) -> None:
        self._send(self._http2.send_trailers, stream, trailers)

    def respond(self, stream: int, headers: Headers, parts: Sequence[bytes], trailers: Headers) -> None:
        """A whole response in one step."""
        http2 = self._http2
        try:
            http2.send_response(stream, headers)
            for part in parts:
                http2.send_data(stream, part)
            http2.send_trailers(stream, trailers)
        except (ngh2.StreamProtocolError, ngh2.ConnectionStateError):
            return  # as in `_send`
        if not self._is_flush_due:
            self._flush_soon()

    def reset(self, stream: int, is_answered: bool) -> None:
        self._send(self._http2.reset_stream, stream, ngh2.ErrorCode.NO_ERROR if is_answered else ngh2.ErrorCode.CANCEL)

    def acknowledge(self, stream: int, size: int) -> None:
        """Lets the caller send that much more."""
        try:
            self._http2.acknowledge_received_data(size, stream)
        except ngh2.ConnectionStateError:
            return
        if not self._is_flush_due and self._http2.want_write:
            self._flush_soon()

    def set_wide(self, is_wide: bool) -> None:
        """A wide window saves a large message its round trips, but is more to hold if that must wait.

        So a connection has one only while its messages find room, and it has few streams.
        """
        if is_wide != self._is_wide and (not is_wide or 2 * len(self._streams) <= _MOST_WIDE_STREAMS):
            self._is_wide, window = is_wide, _WIDE_WINDOW_BYTES if is_wide else WINDOW_BYTES
            self._send(self._http2.update_settings, {ngh2.Setting.INITIAL_WINDOW_SIZE: window})

    def unsent(self, stream: int) -> int:
        return self._http2.queued_body_size(stream)

    def window(self, stream: int) -> int:
        """How much more the caller will take on this stream."""
        try:
            return self._http2.stream_remote_window_size(stream)
        except (ngh2.StreamProtocolError, ngh2.ConnectionStateError):
            return 0

    def can_send_at_once(self, stream: int, size: int) -> bool:
        has_room = size + self._http2.queued_body_size() <= _MOST_QUEUED_BYTES
        return self._is_writable and has_room and size <= self.window(stream)

    async def wait_to_send(self, stream: int) -> None:
        """Returns when little of the stream is left to send."""
        if self.unsent(stream) > PIECE_BYTES // 4:
            waiter = self._writers[stream] = self.loop.create_future()
            try:
                await waiter
            finally:
                del self._writers[stream]

    def give_notice(self) -> None:
        """Asks the caller to take its next calls elsewhere. Those that are on their way are still taken."""
        self._send(self._http2.send_shutdown_notice)

    def stop(self) -> None:
        """Closes, if the caller has every answer. Closing sooner could make TCP throw their last bytes away."""
        for receiver in list(self._streams.values()):
            receiver.stop()
        if not self._streams and not self._is_flush_due and not any(unsent_bytes(self.transport)):
            self._send(self._http2.terminate_connection)

    def tick(self, stall_seconds: float, idle_seconds: float) -> None:
        """Once a second. Time is counted in ticks, so that a server which was paused drops nobody."""
        delivered = self._written - sum(unsent_bytes(self.transport))
        has_heard, has_sent = self._has_heard, abs(delivered - self._delivered) > _LEAST_PROGRESS_BYTES
        self._has_heard, self._delivered = False, delivered
        # A ping waits behind a long answer, so a caller who is reading that is alive too.
        self._silent_seconds = 0 if has_heard or (has_sent and delivered < self._written) else self._silent_seconds + 1
        self._idle_seconds = 0 if self._streams else self._idle_seconds + 1
        for receiver in list(self._streams.values()):
            receiver.tick(has_heard, has_sent)
        has_vanished = self._silent_seconds > _PING_AFTER_SECONDS + _PING_ANSWER_SECONDS
        if has_vanished or (not self._has_greeted and self._idle_seconds > stall_seconds):
            self.transport.abort()
        elif self._idle_seconds > idle_seconds:
            self.stop()
        elif self._silent_seconds == _PING_AFTER_SECONDS:
            self._send(self._http2.ping)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport
        self.peer = (transport.get_extra_info("peername") or [None])[0]
        self._connections.add(self)
        self._http2.initiate_connection(_SETTINGS)
        self._http2.set_local_window_size(_CONNECTION_WINDOW_BYTES)
        self._flush()

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.discard(self)
        self._close()

    def data_received(self, data: bytes) -> None:
        if not self._is_open:
            return
        self._has_heard = True
        try:
            self._http2.receive_data(data)
        except ngh2.NGH2Error:  # it is not HTTP/2, or is past a limit
            self._close()
            self.transport.abort()
            return
        self._handle_events()
        if not self._is_flush_due and self._is_open and self._http2.want_write:
            self._flush_soon()

    def pause_writing(self) -> None:
        self._is_writable = False

    def resume_writing(self) -> None:
        self._is_writable = True
        if not self._is_flush_due:
            self._flush_soon()

    def _handle_events(self) -> None:
        streams = self._streams
        event: Any
        for event in self._http2.events():
            kind = type(event)
            if kind is ngh2.DataReceived:
                if (receiver := streams.get(event.stream_id)) is not None:
                    receiver.receive(event.data, event.end_stream)
            elif kind is ngh2.RequestReceived:
                self._idle_seconds = 0
                if self._is_wide and len(streams) >= _MOST_WIDE_STREAMS:
                    self.set_wide(False)
                receiver = streams[event.stream_id] = self._accept(self, event.stream_id)
                receiver.open(event.headers)
                if event.end_stream:
                    receiver.receive(b"", True)
            elif kind is ngh2.StreamClosed:
                if (receiver := streams.pop(event.stream_id, None)) is not None:
                    receiver.close()
            elif kind is ngh2.TrailersReceived and event.stream_id in streams:
                streams[event.stream_id].receive(b"", True)
            elif kind is ngh2.SettingsReceived:
                self._has_greeted = True
            elif kind is ngh2.ConnectionClosed:
                self._close()
                self.transport.close()

    def _send(self, operation: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        try:
            operation(*arguments, **keywords)
        except (ngh2.StreamProtocolError, ngh2.ConnectionStateError):
            pass  # the stream or the connection has just gone, and its receiver is about to hear of it
        if not self._is_flush_due:
            self._flush_soon()

    def _flush_soon(self) -> None:
        self._is_flush_due = True
        self.loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._is_flush_due = False
        if not self._is_open or not self._is_writable or self.transport.is_closing():
            return
        if data := self._http2.data_to_send():
            self._written += len(data)
            self.transport.write(data)
        self._handle_events()
        for stream, waiter in self._writers.items():
            if not waiter.done() and self.unsent(stream) <= PIECE_BYTES // 4:
                waiter.set_result(None)

    def _close(self) -> None:
        self._is_open = False
        while self._streams:
            self._streams.popitem()[1].close()
