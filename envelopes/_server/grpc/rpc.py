"""One gRPC call on an HTTP/2 stream: its key, metadata, deadline, messages and status.

On the wire each message follows five bytes: whether it is compressed, and its length. A caller may send only a window's
worth more than we have acknowledged, and we acknowledge only while a message is being read and the budget has room
for it. So a call that must wait holds little, and does not hold up the other calls on its connection.
"""

from __future__ import annotations

import asyncio
import math
import re
import time
import zlib
from collections.abc import Awaitable, Mapping
from functools import lru_cache
from typing import Any, Callable, NamedTuple
from urllib.parse import quote as percent_encoded

from envelopes._engine.errors import Refusal, too_large
from envelopes._server.access.keys import KEY_HEADER, KeyFile, unauthorized
from envelopes._server.budget import LEAST_BYTES_A_SECOND, READERS_PATIENCE, SMALL_BYTES, Hold
from envelopes._server.data_plane import DataPlane
from envelopes._server.grpc.http2 import MOST_HEADER_BYTES, PIECE_BYTES, WINDOW_BYTES, Connection, Headers, UniqueHeader
from envelopes._server.observe.record import RequestLine, RequestRecord
from envelopes._tensors.errors import EnvelopeError, RequestError, quote
from envelopes._tensors.messages import TRACE_HEADERS

_INVALID_ARGUMENT, _INTERNAL = b"3", b"13"
_CODES = {
    **dict.fromkeys((408, 504), b"4"),  # DEADLINE_EXCEEDED
    404: b"5",  # NOT_FOUND
    403: b"7",  # PERMISSION_DENIED
    **dict.fromkeys((413, 429, 431, 507), b"8"),  # RESOURCE_EXHAUSTED
    412: b"9",  # FAILED_PRECONDITION
    409: b"10",  # ABORTED
    501: b"12",  # UNIMPLEMENTED
    **dict.fromkeys((502, 503), b"14"),  # UNAVAILABLE
    401: b"16",  # UNAUTHENTICATED
}
_OK = (b"grpc-status", b"0")
_RESPONSE = ((b":status", b"200"), (b"content-type", b"application/grpc"), (b"grpc-accept-encoding", b"deflate,gzip"))
_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
_TIMEOUT_UNITS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_LONGEST_DETAILS = 2000  # percent-encoded, they must fit the 8 KiB of metadata that clients accept
_UNENCODED = "".join(map(chr, range(0x20, 0x7F))).replace("%", "")
# These describe an HTTP body, which is the server's own on the way to the worker.
_NOT_METADATA = re.compile(
    rb"content-|accept|grpc-|inference-header-|ts_stream_next|.*-bin$"
    rb"|(connection|keep-alive|proxy-connection|te|transfer-encoding|upgrade)$"
)
_METADATA_KEY = re.compile(rb"[a-z0-9_.-]+")
_PREFIX_BYTES = 5
_JOINED_BELOW = 1 << 12
_SHARED_PATIENCE = 6  # times that of a call which has its connection to itself


class Method(NamedTuple):
    name: str
    serve: Callable[[Rpc], Awaitable[None]]
    is_counted: bool = False  # in the metrics
    is_open: bool = False  # to callers with no key
    takes_stream: bool = False
    # Only a method that takes tensors has these. The first finds the model's name at the start of a message, if it
    # is there. The second answers a request with no task, or says that it cannot.
    model_name: Callable[[bytes], bytes] | None = None
    serve_at_once: Callable[[Rpc, Received], bool] | None = None


class Received(NamedTuple):
    """One message, in the pieces in which it came."""

    parts: list[bytes]
    size: int
    hold: Hold | None = None  # if it is large; the call's end releases it, if nothing has before


class _Head(NamedTuple):
    """What a call's headers say."""

    path: bytes
    metadata: dict[str, str]  # shared with other calls
    is_grpc: bool
    is_too_large: bool
    timeout: bytes
    encoding: bytes


class Rpc:
    """A method that takes one request has one `record`. One that takes a stream makes its own."""

    method: Method
    record: RequestRecord | None = None
    deadline = math.inf
    work: asyncio.Future[Any] | None = None  # it is cancelled if the caller leaves
    is_over = False
    is_stopping = False
    trailers: Headers = ()
    metadata: Mapping[str, str]

    _authorization = ""
    _encoding = b""
    _timer: asyncio.TimerHandle | None = None
    _has_responded = False
    _is_writing = False  # half of a message has been handed over
    # Reading.
    _buffered = _unacknowledged = 0
    _wants_more = True
    _has_caller_ended = False
    _news: asyncio.Future[None] | None = None
    _fault: Refusal | None = None
    _holds: set[Hold] | None = None
    # The message that is being read.
    _size = -1  # until its prefix has come
    _is_compressed = False
    _hold: Hold | None = None
    _lacks_room: tuple[int, int] | None = None  # what its hold must wait for
    _whole: Received | None = None
    # Stalls.
    _was_buffered = _unheard = _unread = _was_unsent = 0

    def __init__(
        self, plane: DataPlane, methods: Mapping[bytes, Method], keys: KeyFile | None, link: Connection, stream: int
    ) -> None:
        self.plane = plane
        self._methods = methods
        self._keys = keys
        self._link = link
        self._stream = stream
        self._chunks: list[bytes] = []

    def request_line(self) -> RequestLine:
        return "grpc", self.method.name, None, self._link.peer

    def new_record(self) -> RequestRecord:
        record = RequestRecord(self.metadata, self)
        if self.method.is_counted:
            record.method = self.method.name
        return record

    def check_key(self) -> None:
        """A stream can outlive its key, so each message is checked."""
        if self._keys is not None and not self.method.is_open and not self._keys.admits(self._authorization):
            raise unauthorized(self._authorization)

    def new_hold(self, model: str) -> Hold:
        hold = Hold(self.plane.budget, model)
        self._holds = self._holds or set()
        self._holds.add(hold)
        return hold

    def release(self, hold: Hold | None) -> None:
        if hold is not None and self._holds:
            self._holds.discard(hold)
            hold.release()

    def send_back(self, record: RequestRecord, headers: Mapping[str, str]) -> None:
        """A response's headers become trailing metadata."""
        trailers: list[tuple[bytes, bytes]] = [UniqueHeader(b"x-request-id", record.request_id.encode())]
        self.trailers = trailers
        if len(headers) > 1 or "content-type" not in headers:
            for name, text in headers.items():
                key = name.lower().encode(errors="replace")
                if _metadata_name(key) not in ("", "x-request-id") and text.isascii() and text.isprintable():
                    trailers.append((key, text.strip().encode()))

    def run(self, work: Awaitable[None]) -> None:
        """The call ends with `work`, and has its error for a status."""
        self.work = asyncio.ensure_future(work)
        self.work.add_done_callback(self._on_done)

    async def read(self) -> Received | None:
        """None once the caller has sent its last."""
        while (received := self._whole or self._next()) is None:
            if self._hold is not None and self._lacks_room is not None:
                await self._hold.wait(*self._lacks_room)
            elif self._has_caller_ended:
                if self._has_begun:
                    raise RequestError("the call ended in the middle of a request")
                return None
            elif self.is_stopping and self.method.takes_stream and not self._has_begun:
                raise stopping()
            else:
                await self._wait_for_news()
        self._whole = None
        return await self._inflated(received) if self._is_compressed else received

    async def read_one(self) -> Received:
        received = await self.read()
        if received is None:
            raise RequestError("the call ended with no request")
        return received

    async def write(self, *parts: bytes | memoryview) -> None:
        """One message. It returns when little is left to send."""
        link, stream = self._link, self._stream
        if not self._has_responded:
            self._has_responded = True
            link.start_response(stream, _RESPONSE)
        link.send(stream, sum(map(len, parts)).to_bytes(_PREFIX_BYTES, "big"))
        self._is_writing = True
        for part in parts:
            for start in range(0, len(part), PIECE_BYTES):
                link.send(stream, part if len(part) <= PIECE_BYTES else memoryview(part)[start : start + PIECE_BYTES])
                self._unread = 0
                await link.wait_to_send(stream)
        self._is_writing = False

    def answer_at_once(self, message: bytes) -> bool:
        """Ends the call with its one message, unless that is large and would have to wait."""
        size = len(message)
        if size > SMALL_BYTES and not self._link.can_send_at_once(self._stream, size + _PREFIX_BYTES):
            return False
        self._link.respond(
            self._stream, _RESPONSE, (size.to_bytes(_PREFIX_BYTES, "big"), message), (_OK, *self.trailers)
        )
        self._end(200)
        return True

    def finish(self, error: BaseException | None = None) -> None:
        if self.is_over:
            return
        status, trailers = 200, [_OK, *self.trailers]
        if error is not None:
            if not isinstance(error, EnvelopeError):
                error = (self.record or self.new_record()).report_fault(error)
            status = error.status
            if status < 500:  # a stream has no record of a request that it refuses to read
                self.record = self.record or self.new_record()
            echoed = {name.encode(): text.encode() for name, text in self.metadata.items() if name in TRACE_HEADERS}
            trailers = [
                (b"grpc-status", _CODES.get(status, _INVALID_ARGUMENT if status < 500 else _INTERNAL)),
                (b"grpc-message", percent_encoded(details(error), _UNENCODED).strip().encode()),
                *{**echoed, **dict(self.trailers)}.items(),
            ]
        if self._is_writing:  # no status can follow half a message
            self._link.reset(self._stream, is_answered=False)
        elif self._has_responded:
            self._link.end_response(self._stream, trailers)
        else:
            self._link.start_response(self._stream, [*_RESPONSE, *trailers], is_end=True)
        self._end(status)

    def open(self, headers: Headers) -> None:
        path, metadata, is_grpc, is_too_large, timeout, self._encoding = _read_head(headers)
        method = self.method = self._methods.get(path) or _unknown_method(path)
        if self._keys is not None:  # so that nothing after this can pass it on or log it
            metadata = metadata.copy()
            self._authorization = metadata.pop(KEY_HEADER, "")
        self.metadata = metadata
        if not method.takes_stream:
            self.record = self.new_record()
        try:
            if not is_grpc:
                self._link.start_response(self._stream, [(b":status", b"415")], is_end=True)
                return self._end(415)
            if is_too_large:
                raise Refusal(431, f"the call's metadata is past the limit of {MOST_HEADER_BYTES:,} bytes")
            if self._keys is not None:
                self.check_key()
            if timeout:
                self._set_deadline(timeout)
        except Refusal as refusal:
            return self.finish(refusal)
        if method.serve_at_once is None:
            self.run(method.serve(self))

    def receive(self, data: bytes, is_end: bool) -> None:
        size, chunks = len(data), self._chunks
        self._unacknowledged += size
        self._has_caller_ended = is_end
        if not self._wants_more:
            if size:
                self.finish(_one_too_many())
            return
        try:
            is_first = self.work is None and not chunks
            # Most calls are one frame, which holds one small message.
            if is_first and size == _PREFIX_BYTES + int.from_bytes(data[:_PREFIX_BYTES], "big") <= self.plane.max_bytes:
                self._wants_more = False
                self._start(tuple.__new__(Received, ([data[_PREFIX_BYTES:]], size - _PREFIX_BYTES, None)))
                return
            if size < _JOINED_BELOW and chunks and len(chunks[-1]) < _JOINED_BELOW:
                chunks[-1] += data  # a list of tiny chunks would take many times their size
            elif size:
                chunks.append(data)
            self._buffered += size
            if self._buffered < self._size and 2 * self._unacknowledged < WINDOW_BYTES and not is_end:
                return  # there is nothing to do yet
            if self.work is not None:
                self._wake()
            elif (received := self._next()) is not None or self._lacks_room is not None or is_end:
                self._start(received)
        except Exception as error:
            self.finish(error)

    def tick(self, has_heard: bool, has_sent: bool) -> None:
        """Whoever makes steady progress is never cut off, however slow."""
        link, patience = self._link, self.plane.stall_seconds
        unsent = link.unsent(self._stream)
        if self.is_over and not unsent and self._was_unsent < 0:
            return link.reset(self._stream, is_answered=True)  # its caller still sends, or has not said that it is done
        is_moving = unsent < self._was_unsent or (has_sent and link.window(self._stream) > 0)
        self._unread = self._unread + 1 if unsent and not is_moving else 0
        self._was_unsent = -1 if self.is_over and not unsent else unsent
        if self._unread > READERS_PATIENCE * patience:  # a caller that stops reading may hold up a worker
            link.reset(self._stream, is_answered=False)
            return self.close()
        is_reading = self._wants_more and (self._news is not None or self.work is None)
        least = LEAST_BYTES_A_SECOND * patience if self._hold is not None and self.plane.budget.waiters else 0
        if not is_reading or self._buffered > self._was_buffered + least:
            self._was_buffered, self._unheard = self._buffered, 0
        elif self._has_begun or not self.method.takes_stream:
            self._unheard += 1 if has_heard and self._buffered == self._was_buffered else _SHARED_PATIENCE
            if self._unheard > _SHARED_PATIENCE * patience:
                self._fault = Refusal(408, f"the request stalled, and was given up after {self._buffered:,} bytes")
                self._wake()
                if self.work is None:
                    self.finish(self._fault)

    def stop(self) -> None:
        if not self.is_stopping:
            self.is_stopping = True
            self._wake()

    def close(self) -> None:
        if not self.is_over:
            self._end(None)
        self._link.acknowledge(self._stream, self._unacknowledged)
        self._unacknowledged = 0

    @property
    def _has_begun(self) -> bool:
        return self._size >= 0 or self._buffered > 0

    @property
    def _limit(self) -> int:
        return SMALL_BYTES if self.method.model_name is None else self.plane.max_bytes

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            if self.method.model_name is None:
                raise Refusal(413, f"a request to {self.method.name} is past the limit of {SMALL_BYTES:,} bytes")
            raise too_large(self._limit)

    def _set_deadline(self, timeout: bytes) -> None:
        digits, unit = timeout[:-1], _TIMEOUT_UNITS.get(timeout[-1:])
        if unit is None or not digits.isdigit() or len(digits) > 18:
            raise Refusal(400, f"grpc-timeout must be a number and a unit, not {quote(timeout.decode('latin-1'))}")
        seconds = int(digits) * unit
        self.deadline = time.monotonic() + seconds
        self._timer = self._link.loop.call_later(seconds, self._expire)

    def _expire(self) -> None:
        self.finish(Refusal(504, "the call's deadline has passed"))

    def _on_done(self, work: asyncio.Future[None]) -> None:
        if not work.cancelled():
            self.finish(work.exception())

    def _end(self, status: int | None) -> None:
        """With no status, the caller has left."""
        work, record = self.work, self.record
        self.is_over, self._wants_more = True, False
        self.work = self.record = self._whole = None
        self._chunks.clear()
        if work is not None and not work.done():
            work.cancel()
        if self._timer is not None:
            self._timer.cancel()
        while self._holds:
            self._holds.pop().release()
        if record is not None:
            record.status = status or record.status
            self.plane.observe(record)

    def _start(self, received: Received | None) -> None:
        """For a method that may need no task. Without `received`, it needs one to wait or to fail."""
        at_once = self.method.serve_at_once
        assert at_once is not None
        if received is None or self._is_compressed or not at_once(self, received):
            self._whole = received
            self.run(self.method.serve(self))

    def _next(self) -> Received | None:
        """The next message, if all of it has come and has room. If only the former is missing, it asks for more."""
        chunks, size = self._chunks, self._size
        if size < 0 and self._buffered >= _PREFIX_BYTES:
            while len(chunks[0]) < _PREFIX_BYTES:
                chunks[:2] = [chunks[0] + chunks[1]]
            first = chunks[0]
            self._is_compressed = first[0] > 0
            if self._is_compressed and (first[0] > 1 or self._encoding not in _WINDOW_BITS):
                raise _unknown_encoding(self._encoding)
            size = self._size = int.from_bytes(first[1:_PREFIX_BYTES], "big")
            self._check_size(size)
            chunks[0] = first[_PREFIX_BYTES:]
            self._buffered -= _PREFIX_BYTES
        if size > SMALL_BYTES and self._buffered > SMALL_BYTES and not self._charge(min(self._buffered, size)):
            return None
        if not 0 <= size <= self._buffered:
            self._link.acknowledge(self._stream, self._unacknowledged)
            self._unacknowledged = 0
            return None
        self._wants_more = self.method.takes_stream
        if size == self._buffered:
            self._chunks = []
        elif self._wants_more:
            chunks = self._take(size)
        else:
            raise _one_too_many()
        if self._keys is not None:
            self.check_key()
        hold, self._hold, self._size = self._hold, None, -1
        self._buffered -= size
        self._was_buffered = self._unheard = 0
        return Received(chunks, size, hold)

    def _charge(self, held: int) -> bool:
        if self._hold is None:
            assert self.method.model_name is not None
            first = self._chunks[0]
            start = first if len(first) >= _JOINED_BELOW else b"".join(self._chunks[:2])
            name = self.method.model_name(start).decode(errors="replace")
            self._hold = self.new_hold(name if self.plane.catalogue.lookup(name, "") else "")
        most = self._limit if self._is_compressed else self._size  # a compressed message may come to any size
        has_room = self._hold.take(held, most)
        self._lacks_room = None if has_room else (held, most)
        self._link.set_wide(has_room and not self.plane.budget.waiters)
        return has_room

    async def _inflated(self, received: Received) -> Received:
        """In steps, so that neither the loop nor the budget is surprised by a message that grows a thousandfold."""
        inflater, hold, parts, size = zlib.decompressobj(_WINDOW_BITS[self._encoding]), received.hold, [], 0
        try:
            for part in received.parts:
                while piece := inflater.decompress(part, WINDOW_BYTES):
                    parts.append(piece)
                    part, size = inflater.unconsumed_tail, size + len(piece)
                    self._check_size(size)
                    if size > max(SMALL_BYTES, received.size):
                        hold = hold or self.new_hold("")
                        if not hold.take(size, self._limit):
                            await hold.wait(size, self._limit)
                        await asyncio.sleep(0)
            if not inflater.eof or inflater.unused_data:
                raise zlib.error("it does not end where the message does")
        except zlib.error as error:
            raise RequestError(f"the request is not valid {self._encoding.decode()} data: {error}") from None
        return Received(parts, size, hold)

    def _take(self, size: int) -> list[bytes]:
        """Of more than `size` bytes that have come."""
        chunks, count = self._chunks, 0
        while len(chunks[count]) <= size:
            size -= len(chunks[count])
            count += 1
        parts = [*chunks[:count], chunks[count][:size]]
        chunks[: count + 1] = [chunks[count][size:]]
        return parts

    async def _wait_for_news(self) -> None:
        self._news = self._link.loop.create_future()
        try:
            await self._news
        finally:
            self._news = None
        if self._fault is not None:
            raise self._fault

    def _wake(self) -> None:
        if self._news is not None and not self._news.done():
            self._news.set_result(None)


def details(error: EnvelopeError) -> str:
    return str(error).encode(errors="replace")[:_LONGEST_DETAILS].decode(errors="ignore")


def stopping() -> Refusal:
    return Refusal(503, "the server is shutting down; call again on a new connection")


@lru_cache(maxsize=32)
def _read_head(headers: Headers) -> _Head:
    """A client sends the same with each call, unless it has deadlines or traces."""
    metadata, size = {}, 0
    for key, value in headers:
        size += len(key) + len(value) + 32  # as HTTP/2 counts
        if name := _metadata_name(key):
            text = value.decode("latin-1")
            if text.isascii() and text.isprintable():
                metadata[name] = text
    sent, is_too_large = dict(headers), size > MOST_HEADER_BYTES
    return _Head(
        sent.get(b":path", b""),
        {} if is_too_large else metadata,
        sent.get(b"content-type", b"").startswith(b"application/grpc"),
        is_too_large,
        sent.get(b"grpc-timeout", b""),
        sent.get(b"grpc-encoding", b""),
    )


@lru_cache(maxsize=256)
def _metadata_name(key: bytes) -> str:
    """Empty for a header that is no metadata."""
    return key.decode() if _METADATA_KEY.fullmatch(key) and not _NOT_METADATA.match(key) else ""


def _unknown_method(path: bytes) -> Method:
    async def refuse(rpc: Rpc) -> None:
        raise Refusal(501, f"this server has no method {quote(path.decode('latin-1'))}")

    return Method(path.decode("latin-1").rpartition("/")[2], refuse)


def _unknown_encoding(encoding: bytes) -> Refusal:
    if encoding in (b"", b"identity", *_WINDOW_BITS):
        return Refusal(400, "the request does not start as a gRPC message does, or lacks its grpc-encoding")
    return Refusal(501, f"grpc-encoding {quote(encoding.decode('latin-1'))} is not supported; use gzip or deflate")


def _one_too_many() -> RequestError:
    return RequestError("this method takes one request, and was sent more")
