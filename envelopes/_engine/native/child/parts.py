"""A worker's end of its calls to other models. Each has a connection to itself, and closing that hangs up."""

from __future__ import annotations

import asyncio
import marshal
import os
import socket
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager
from typing import Any

from envelopes._engine.native.protocol import PART_SIZES, enlarge, part_frame
from envelopes._pipelines.link import Link, Order, PartError
from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.datatypes import Array
from envelopes._tensors.messages import Reply
from envelopes._tensors.tensor import Outputs

_Answer = tuple[Reply, bool]  # and whether it is a chunk, so that more follows
_FIRST_READ_BYTES = 1 << 14
_MOST_IDLE = 64


class EngineLink(Link):
    def __init__(self, address: str) -> None:
        self._address, self._pid = address, os.getpid()
        self._idle: list[_Connection] = []
        os.register_at_fork(after_in_child=self._idle.clear)

    def infer(self, order: Order) -> Outputs[Array]:
        frame = self._frame(order, False)
        with self._connection(order, is_blocking=True) as connection:
            return order.answer(*connection.ask(frame))

    async def infer_async(self, order: Order) -> Outputs[Array]:
        frame = self._frame(order, False)
        with self._connection(order, is_blocking=False) as connection:
            return order.answer(*await connection.ask_async(frame))

    def stream(self, order: Order) -> Generator[Any, None, None]:
        frame = self._frame(order, True)
        with self._connection(order, is_blocking=True) as connection:
            yield from order.pieces(*connection.ask(frame), False)
            while connection.is_in_call:
                yield from order.pieces(*connection.ask([]), True)

    async def stream_async(self, order: Order) -> AsyncGenerator[Any, None]:
        frame = self._frame(order, True)
        with self._connection(order, is_blocking=False) as connection:
            while frame or connection.is_in_call:
                for piece in order.pieces(*await connection.ask_async(frame), not frame):
                    yield piece
                frame = []

    def _frame(self, order: Order, is_streamed: bool) -> list[Any]:
        body, headers = order.request(self._takes, is_streamed)
        return part_frame((self._pid, *order.part, [call.id for call in order.callers], headers), body)

    def _takes(self, order: Order) -> Signature:
        """Asked each time, since a rollout may change it. The engine answers from what it knows."""
        with self._connection(order, is_blocking=True) as connection:
            reply, _ = connection.ask(part_frame((self._pid, *order.part, [], None), b""))
        if reply.status != 200:
            order.answer(reply)
        specs, sample_kind = marshal.loads(reply.body)
        return Signature(tuple(TensorSpec(*spec) for spec in specs), sample_kind=sample_kind)

    @contextmanager
    def _connection(self, order: Order, is_blocking: bool) -> Iterator[_Connection]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = _Connection(self._address)
        if connection.socket.getblocking() != is_blocking:
            connection.socket.setblocking(is_blocking)
        try:
            yield connection
        except ConnectionError:
            raise PartError(order.part, 503, "the server is stopping") from None
        finally:
            if connection.is_in_call or len(self._idle) >= _MOST_IDLE:
                connection.socket.close()
            else:
                self._idle.append(connection)


class _Connection:
    def __init__(self, address: str) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.setblocking(True)  # whatever default timeout a handler sets
        enlarge(self.socket)
        self.socket.connect(address)
        self.is_in_call = False
        self._unread = bytearray()
        self._scratch = memoryview(bytearray(_FIRST_READ_BYTES))

    def ask(self, frame: list[Any]) -> _Answer:
        self.is_in_call = True
        for part in frame:
            self.socket.sendall(part)
        reading = self._read()
        step = next(reading)
        while type(step) is memoryview:
            step = reading.send(self.socket.recv_into(step))
        return step  # type: ignore[no-any-return]

    async def ask_async(self, frame: list[Any]) -> _Answer:
        self.is_in_call, loop = True, asyncio.get_running_loop()
        for part in frame:
            await loop.sock_sendall(self.socket, part)
        reading = self._read()
        step = next(reading)
        while type(step) is memoryview:
            step = reading.send(await loop.sock_recv_into(self.socket, step))
        return step  # type: ignore[no-any-return]

    def _read(self) -> Generator[Any, int, None]:
        """Yields memory to be filled, is told how much was, and in the end yields the answer."""
        unread, start = self._unread, PART_SIZES.size
        while len(unread) < start or len(unread) < start + PART_SIZES.unpack_from(unread)[0]:
            unread += self._scratch[: _some((yield self._scratch))]
        head_size, size = PART_SIZES.unpack_from(unread)
        status, headers, is_chunk = marshal.loads(unread[start : start + head_size])
        body = unread[start + head_size : start + head_size + size]
        del unread[: start + head_size + size]
        if (filled := len(body)) < size:
            first, body = body, bytearray(size)
            body[:filled] = first
            while filled < size:
                filled += _some((yield memoryview(body)[filled:]))
        self.is_in_call = is_chunk
        yield Reply(body, headers, status), is_chunk  # type: ignore[arg-type]


def _some(count: int) -> int:
    if not count:
        raise ConnectionResetError
    return count
