"""Sends chunks of rows, several at a time, and gives their answers in order.

Nobody knows beforehand what a row costs, so chunks start small and grow until an answer takes a tenth of the timeout.

A chunk that the model refuses is halved, and so on down. That ends either at one row, which is then named, or with
every part answered, as when the chunk was merely too large. Later chunks then stay as small as those parts.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Callable, NamedTuple

from envelopes._client.errors import ClientError, TimedOut
from envelopes._client.scoring.rows import CHUNK_BYTES, Rows, byte_count, chunks
from envelopes._protocols.json_tensors import describe_shapes, row_count, with_listed_rows
from envelopes._schema.signature import Signature
from envelopes._tensors.tensor import Outputs, Tensor

Infer = Callable[[Sequence[Tensor]], Outputs[Tensor]]

FAULTS_OF_ROWS = frozenset({400, 413, 422, 500, 507})  # statuses that fewer rows, or other rows, may not get

_BUSY = (429, 503)
_PAUSES_WHILE_BUSY = (0.25, 1, 4, 15)
_FIRST_CHUNK_ROWS = 8
_MAX_CHUNK_ROWS = 10_000
_MAX_GROWTH = 4
_MAX_SECONDS_A_CHUNK = 10


class Answered(NamedTuple):
    rows: Rows
    outputs: Outputs[Tensor]
    seconds: float


class RowsFailed(ValueError):
    def __init__(self, rows: Rows, error: Exception) -> None:
        is_late = len(rows) > 1 and isinstance(error, TimedOut)
        super().__init__(f"{rows}: {error}" + ("; lower --chunk-rows, or raise --timeout" if is_late else ""))


class NotByRows(ValueError):
    """The model does not give a row of outputs for each row of inputs."""


def listed_rows(outputs: Outputs[Tensor]) -> Outputs[Tensor]:
    """A tensor handler's list of objects arrives as one JSON text. This makes a row of each item."""
    return Outputs(with_listed_rows(outputs, Signature(sample_kind="document")))


class Sender:
    def __init__(self, infer: Infer, chunk_rows: int | None, concurrency: int, timeout: float) -> None:
        self._seconds_a_chunk = min(timeout / 10, _MAX_SECONDS_A_CHUNK)
        self._infer, self._concurrency = infer, concurrency
        self._is_fixed = chunk_rows is not None
        self._chunk_rows = chunk_rows or _FIRST_CHUNK_ROWS
        self._max_rows = chunk_rows or _MAX_CHUNK_ROWS
        self._lists_rows = False
        self.lowered_to: int | None = None  # rows in a chunk, if those of --chunk-rows were too many

    def answers(self, blocks: Iterable[Rows]) -> Iterator[Answered]:
        pending: deque[AsyncResult[list[Answered]]] = deque()
        in_flight = 1  # until the first answer shows that the model takes such rows at all
        # Unlike an executor's threads, these do not keep an interrupted command alive until their requests end.
        with ThreadPool(self._concurrency) as pool:
            for chunk in chunks(blocks, lambda: self._chunk_rows, None if self._is_fixed else CHUNK_BYTES):
                pending.append(pool.apply_async(self._in_parts, [chunk]))
                if len(pending) >= in_flight:
                    yield from self._taken(pending.popleft().get())
                    in_flight = self._concurrency
            while pending:
                yield from self._taken(pending.popleft().get())

    def _taken(self, parts: list[Answered]) -> Iterator[Answered]:
        largest = max(parts, key=lambda part: len(part.rows))
        count = len(largest.rows)
        if len(parts) > 1:
            self._max_rows = min(self._max_rows, count)
            self.lowered_to = self._max_rows if self._is_fixed else None
        fitting = min(
            count * self._seconds_a_chunk / max(largest.seconds, 1e-3),
            count * CHUNK_BYTES / max(byte_count(largest.outputs.values()), 1),
            self._chunk_rows * _MAX_GROWTH,
        )
        self._chunk_rows = self._max_rows if self._is_fixed else max(1, min(int(fitting), self._max_rows))
        return (part._replace(outputs=self._by_rows(part)) for part in parts)

    def _by_rows(self, part: Answered) -> Outputs[Tensor]:
        """For a single row, only earlier answers can tell a list of rows from a row that is a list."""
        outputs, count = part.outputs, len(part.rows)
        if self._lists_rows or row_count(outputs) != count:
            outputs, self._lists_rows = listed_rows(outputs), True
        if row_count(outputs) != count:
            raise NotByRows(
                f"for {part.rows} the model gave {describe_shapes(part.outputs)}, which is not one answer for each row"
            )
        return outputs

    def _in_parts(self, rows: Rows) -> list[Answered]:
        try:
            return [self._sent(rows)]
        except ClientError as error:
            if len(rows) == 1 or error.status not in FAULTS_OF_ROWS:
                raise RowsFailed(rows, error) from None
        except ValueError as error:  # a value that cannot travel to this server
            if len(rows) == 1:
                raise RowsFailed(rows, error) from None
        half = len(rows) // 2
        return self._in_parts(rows[:half]) + self._in_parts(rows[half:])

    def _sent(self, rows: Rows) -> Answered:
        pauses = list(_PAUSES_WHILE_BUSY)
        while True:
            start = time.monotonic()
            try:
                outputs = self._infer(list(rows.inputs.values()))
            except ClientError as error:
                if error.status not in _BUSY or not pauses:
                    raise
                time.sleep(pauses.pop(0))
            else:
                return Answered(rows, outputs, time.monotonic() - start)
