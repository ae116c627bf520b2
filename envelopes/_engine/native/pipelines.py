"""The engine's side of pipelines: whether a model's parts are ready, and the calls that its workers make to them.

A worker that waits for a part holds nothing that the part needs. It is not charged to the memory budget, and a full
queue refuses it as it would any caller. So models can wait for each other only in a cycle, and those are refused.
"""

from __future__ import annotations

import asyncio
import marshal
from collections.abc import Iterator
from typing import Any, Callable

from envelopes._engine.engine import Engine, InnerCall, Outcome, Stream
from envelopes._engine.errors import UNAVAILABLE, Refusal
from envelopes._engine.native.job import Job
from envelopes._engine.native.pool import POLL_SECONDS, Resources
from envelopes._engine.native.protocol import PART_SIZES, enlarge, part_frame
from envelopes._engine.native.worker import Worker
from envelopes._engine.servable import Servable
from envelopes._protocols.call import Call
from envelopes._schema.schema import Schema, signatures
from envelopes._tensors.errors import quote
from envelopes._tensors.messages import Reply, error_reply

_BACKLOG = 1024


class Pipelines:
    """`is_coming` tells whether a model of that name is loading, and may not be listed yet."""

    def __init__(self, engine: Engine, resources: Resources, is_coming: Callable[[str], bool]) -> None:
        self.engine, self.resources, self._is_coming = engine, resources, is_coming
        self._catalogue = engine.catalogue
        self._server: asyncio.AbstractServer | None = None
        resources.check_parts = self.check

    async def start(self) -> None:
        loop, address = asyncio.get_running_loop(), self.resources.parts_address
        self._server = await loop.create_unix_server(lambda: _Connection(self), address, backlog=_BACKLOG)

    def close(self) -> None:
        if self._server is not None:
            self._server.close()

    def check(self, pipeline: Servable) -> tuple[str, bool]:
        """Why its parts keep it from being ready, if they do, and whether that will pass by itself."""
        if cycle := self._cycle(pipeline):
            return f"models must form no cycle, and these call each other: {cycle}", False
        for name, version in pipeline.parts:
            part, title = (
                self._catalogue.serving(name, version),
                quote(name) + (version and f" version {quote(version)}"),
            )
            if part is None:
                return f"its part {title} is not served", self._is_coming(name)
            if not part.is_ready:
                return f"of its parts, {part.unavailable()}", not (part.load_error or part.is_switched_off)
        return "", True

    def note_call(self, pipeline: Servable, name: str, version: str) -> None:
        """A handler may also call a model that is none of its attributes."""
        pipeline.called.add((name, version))
        if cycle := self._cycle(pipeline):
            pipeline.called.remove((name, version))
            raise Refusal(500, f"models must form no cycle, and these would call each other: {cycle}")

    async def until_loaded(self, name: str, version: str) -> None:
        """For a call from `initialize`. The startupTimeout of its own model ends the wait."""
        while True:
            part = self._catalogue.serving(name, version)
            if (part.is_ready or part.load_error or part.is_switched_off) if part else not self._is_coming(name):
                return
            await asyncio.sleep(POLL_SECONDS)

    def _cycle(self, pipeline: Servable) -> str:
        paths, seen = [[pipeline]], set()
        for path in paths:
            for part in self._called_by(path[-1], pipeline):
                if part is pipeline:
                    return " > ".join(one.name for one in [*path, part])
                if part not in seen:
                    seen.add(part)
                    paths.append([*path, part])
        return ""

    def _called_by(self, servable: Servable, newcomer: Servable) -> Iterator[Servable]:
        """A newcomer that is not listed yet is about to take its name's calls."""
        is_listed = self._catalogue.lookup(newcomer.name, newcomer.version) is newcomer
        for name, version in {*servable.parts, *servable.called}:
            if name == newcomer.name and version in ("", newcomer.version) and not is_listed:
                yield newcomer
            elif part := self._catalogue.lookup(name, version):
                yield part


class _Connection(asyncio.Protocol):
    """One call at a time, of one worker."""

    def __init__(self, pipelines: Pipelines) -> None:
        self._pipelines = pipelines
        self._transport: Any = None
        self._worker: Worker | None = None
        self._start = b""
        self._head: Any = None
        self._body: list[Any] = []
        self._size = self._missing = 0
        self._work: asyncio.Future[Any] | None = None
        self._outers: list[Job] = []
        self._writable = asyncio.Event()
        self._writable.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        enlarge(transport.get_extra_info("socket"))

    def connection_lost(self, error: Exception | None) -> None:
        if self._work is not None:
            self._work.cancel()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        piece: Any = data
        if self._head is None:
            data = self._start = self._start + data if self._start else data
            if len(data) < PART_SIZES.size or len(data) < (end := PART_SIZES.size + PART_SIZES.unpack_from(data)[0]):
                return
            self._size = self._missing = PART_SIZES.unpack_from(data)[1]
            self._head, self._start, piece = marshal.loads(data[PART_SIZES.size : end]), b"", memoryview(data)[end:]
        self._body.append(piece)
        self._missing -= len(piece)
        if not self._missing:
            self._work = asyncio.ensure_future(self._serve(self._body, *self._head))
            self._head, self._body = None, []

    async def _serve(self, body: list[Any], pid: int, name: str, version: str, ids: list[str], headers: Any) -> None:
        pipelines, workers = self._pipelines, self._pipelines.resources.workers
        worker = self._worker = self._worker or next((one for one in workers if one.pid == pid), None)
        if worker not in workers or worker is None:
            self._transport.close()
            return
        pipeline, inner = workers[worker].servable, None
        self._outers = outers = worker.jobs_of(ids)
        for job in outers:
            job.followers = [*job.followers, self._on_departure]
        worker.calls_to_parts += 1
        try:
            if (name, version) not in pipeline.called:
                pipelines.note_call(pipeline, name, version)
            if not (ids or worker.is_alive):
                await pipelines.until_loaded(name, version)
            if headers is None:
                self._send(await self._takes(name, version))
                return
            if outers and all(job.has_left for job in outers):
                raise asyncio.CancelledError
            call = Call("", headers, headers["content-type"], body, self._size)
            call.dialect = "oip"
            inner = pipelines.engine.inner_call([job.call for job in outers], call)
            await self._pass_on(await inner.to(name, version), inner)
        except Refusal as refusal:
            self._send(error_reply(refusal.status, str(refusal)), inner)
        except asyncio.CancelledError:
            self._send(error_reply(503, "the caller has gone"))
        finally:
            worker.calls_to_parts -= 1
            for job in outers:
                job.followers = [one for one in job.followers if one != self._on_departure]
            self._work, self._outers = None, []
            if inner is not None:
                inner.end()

    async def _takes(self, name: str, version: str) -> Reply:
        """It never waits, since an async worker's loop does."""
        catalogue = self._pipelines.engine.catalogue
        part = catalogue.serving(name, version) or catalogue.find(name, version)
        if part.schema is None and not part.takes_requests:
            raise Refusal(503, str(part.unavailable()), UNAVAILABLE)
        takes = signatures(part.schema or Schema())[0]
        specs = [(spec.name, spec.datatype, tuple(spec.shape)) for spec in takes.specs]
        return Reply(marshal.dumps((specs, takes.sample_kind)))

    async def _pass_on(self, outcome: Outcome, inner: InnerCall) -> None:
        if isinstance(outcome, Stream):
            try:
                while (chunk := await outcome.read()) is not None:
                    self._send(Reply(chunk, outcome.headers, outcome.status), is_chunk=True)
                    await self._writable.wait()
            finally:
                outcome.close()
            outcome = outcome.last
        self._send(outcome, inner)

    def _send(self, reply: Reply, inner: InnerCall | None = None, is_chunk: bool = False) -> None:
        if inner is not None:
            inner.status = reply.status
        if not self._transport.is_closing():
            self._transport.writelines(part_frame((reply.status, dict(reply.headers), is_chunk), reply.body))

    def _on_departure(self) -> None:
        if self._work is not None and all(job.has_left for job in self._outers):
            self._work.cancel()
