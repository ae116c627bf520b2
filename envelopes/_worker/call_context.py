"""The context as a handler sees it during one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from envelopes._worker.deadline import Deadline
from envelopes._worker.exchange import Exchange
from envelopes._worker.outlet import HostSocket


class CallContext:
    """Indexes TorchServe's context by the rows of one call, and notes whether the handler streams."""

    __slots__ = ("_context", "_deadline", "_ids", "_processors", "_socket", "has_ever_streamed", "has_streamed")

    def __init__(self, context: Any, deadline: Deadline | None) -> None:
        self._context = context
        self._deadline = deadline
        self._ids, self._processors = context.request_ids, context.request_processor
        self._socket = getattr(context, "cl_socket", None)
        self.has_streamed = self.has_ever_streamed = False

    def indexed_by(self, owners: Sequence[Exchange]) -> Any:
        """The context, with `owners[i]` behind index i. Call `restore` before TorchServe sees it again."""
        processors = [owner.processor for owner in owners]
        if processors == self._processors and self._ids:
            ids = metric_ids = self._ids.copy()
        else:
            ids = dict(enumerate([owner.id for owner in owners]))
            metric_ids = _MetricIds(ids)
        self._set(
            ids, metric_ids, processors, None if self._socket is None else _Socket(self, self._socket, processors)
        )
        return self._context

    def restore(self) -> None:
        self._set(self._ids, self._ids, self._processors, self._socket)

    def note_chunk(self) -> None:
        self.has_streamed = self.has_ever_streamed = True
        if self._deadline is not None:
            self._deadline.restart()

    def _set(self, ids: Any, metric_ids: Any, processors: Any, socket: Any) -> None:
        context = self._context
        context.request_ids, context.request_processor, context.cl_socket = ids, processors, socket
        metrics = context.metrics
        if metrics is not None:
            metrics.request_ids = metric_ids


class _Socket:
    __slots__ = ("_call", "_processors", "_socket")

    def __init__(self, call: CallContext, socket: Any, processors: Sequence[Any]) -> None:
        self._call, self._socket, self._processors = call, socket, processors

    def sendall(self, frame: bytes) -> None:
        self._call.note_chunk()
        if type(self._socket) is HostSocket:
            self._socket.sendall(frame, self._processors)
        else:
            self._socket.sendall(frame)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)


class _MetricIds(dict[int, str]):
    """TorchServe joins `values()` into each metric's log line, where a request of many rows belongs once."""

    def values(self) -> Any:
        return dict.fromkeys(super().values()).keys()
