"""Gathers rows into chunks, sends several at a time, and gives their answers in order.

Nobody knows beforehand what a row costs, so chunks start small and grow until an answer takes a tenth of the timeout.

A chunk that the model refuses is halved, and so on down. That ends either at one row, which is then named, or with
every part answered, as when the chunk was merely too large. Later chunks then stay as small as those parts.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any, Callable, NamedTuple

import numpy as np

from envelopes._client.errors import ClientError, TimedOut
from envelopes._protocols.json_tensors import describe_shapes, row_count, with_listed_rows
from envelopes._schema.signature import Signature
from envelopes._tensors.datatypes import FLOATS
from envelopes._tensors.tensor import Outputs, Tensor, with_array

# Of a request, and of its reply. TorchServe's own limit is 6.5 MB, and JSON can take three times what binary does.
CHUNK_BYTES = 2 << 20
Infer = Callable[[Sequence[Tensor]], Outputs[Tensor]]

FAULTS_OF_ROWS = frozenset({400, 413, 422, 500, 507})  # statuses that fewer rows, or other rows, may not get

_BUSY = (429, 503)
_PAUSES_WHILE_BUSY = (0.25, 1, 4, 15)
_FIRST_CHUNK_ROWS = 8
_MAX_CHUNK_ROWS = 10_000
_MAX_GROWTH = 4
_MAX_SECONDS_A_CHUNK = 10


@dataclass(frozen=True)
class Rows:
    places: Sequence[int | str]  # for each row, its number in the file, or the name of its own file
    inputs: dict[str, Tensor]
    kept: dict[str, list[Any]]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, part: slice) -> Rows:
        inputs = {name: with_array(tensor, tensor.numpy()[part]) for name, tensor in self.inputs.items()}
        return Rows(self.places[part], inputs, {name: values[part] for name, values in self.kept.items()})

    def __str__(self) -> str:
        first, last = self.places[0], self.places[-1]
        if len(self) == 1:
            return first if isinstance(first, str) else f"row {first}"
        return f"{first} to {last}" if isinstance(first, str) else f"rows {first} to {last}"

    @property
    def form(self) -> dict[str, str]:
        return {name: f"{tensor.datatype} {list(tensor.shape[1:])}" for name, tensor in self.inputs.items()}


def byte_count(tensors: Iterable[Tensor]) -> int:
    arrays = [tensor.numpy() for tensor in tensors]
    return sum(array.nbytes + (sum(map(len, array.flat)) if array.dtype == object else 0) for array in arrays)


def chunks(blocks: Iterable[Rows], wanted_rows: Callable[[], int], max_bytes: int | None) -> Iterator[Rows]:
    """`wanted_rows` is asked anew for each chunk. `max_bytes` holds roughly, and never cuts a row."""
    gathered: list[Rows] = []
    count = size = 0
    for block in blocks:
        row_bytes = max(1, byte_count(block.inputs.values()) // len(block))
        while len(block):
            room = wanted_rows() - count
            if max_bytes:
                room = min(room, (max_bytes - size) // row_bytes)
            if room <= 0 and gathered:
                yield _joined(gathered)
                gathered, count, size = [], 0, 0
                continue
            taken, block = block[: max(room, 1)], block[max(room, 1) :]
            gathered.append(taken)
            count, size = count + len(taken), size + len(taken) * row_bytes
    if gathered:
        yield _joined(gathered)


def _joined(parts: list[Rows]) -> Rows:
    inputs = {
        name: with_array(tensor, np.concatenate([part.inputs[name].numpy() for part in parts]))
        for name, tensor in parts[0].inputs.items()
    }
    kept = {name: list(chain.from_iterable(part.kept[name] for part in parts)) for name in parts[0].kept}
    return Rows(list(chain.from_iterable(part.places for part in parts)), inputs, kept)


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


def _agree(whole: Outputs[Tensor], parts: list[Outputs[Tensor]]) -> bool:
    """Loosely, since a batch's size moves the last digits, and in half precision more than those."""
    for name, tensor in whole.items():
        arrays = [part[name].numpy() for part in parts if name in part]
        if tensor.datatype != "BYTES" and {array.shape[1:] for array in arrays if array.ndim} == {tensor.shape[1:]}:
            one, other = tensor.numpy().astype(float), np.concatenate(arrays).astype(float)
            margin = 0.02 * np.abs(one[np.isfinite(one)]).max(initial=0) if tensor.datatype in FLOATS else 0
            if one.shape == other.shape and not np.allclose(one, other, 0, margin, equal_nan=True):
                return False
    return True


class Sender:
    def __init__(self, infer: Infer, chunk_rows: int | None, concurrency: int, timeout: float) -> None:
        self._seconds_a_chunk = min(timeout / 10, _MAX_SECONDS_A_CHUNK)
        self._infer, self._concurrency = infer, concurrency
        self._is_fixed = chunk_rows is not None
        self._chunk_rows = chunk_rows or _FIRST_CHUNK_ROWS
        self._max_rows = chunk_rows or _MAX_CHUNK_ROWS
        self._lists_rows = self._is_checked = False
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
        if count > 1 and not self._is_checked and (len(parts) > 1 or not self._is_fixed):
            self._check_independence(largest)
        fitting = min(
            count * self._seconds_a_chunk / max(largest.seconds, 1e-3),
            count * CHUNK_BYTES / max(byte_count(largest.outputs.values()), 1),
            self._chunk_rows * _MAX_GROWTH,
        )
        self._chunk_rows = self._max_rows if self._is_fixed else max(1, min(int(fitting), self._max_rows))
        return (part._replace(outputs=self._by_rows(part)) for part in parts)

    def _check_independence(self, part: Answered) -> None:
        """Chunks that the user did not choose must not show in the answers, as they do if a model normalises rows."""
        self._is_checked, half = True, len(part.rows) // 2
        halves = [one.outputs for rows in (part.rows[:half], part.rows[half:]) for one in self._in_parts(rows)]
        if not _agree(part.outputs, halves) and _agree(
            part.outputs, [one.outputs for one in self._in_parts(part.rows)]
        ):
            raise NotByRows(
                "the model's answer to a row depends on the rows sent with it; "
                "set --chunk-rows to the number of rows that belong together"
            )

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
