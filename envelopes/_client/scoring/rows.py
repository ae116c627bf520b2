"""Consecutive rows of the input, and how the blocks that are read become the chunks that are sent."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Callable

import numpy as np

from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.tensor import Tensor, with_array

# Of a request, and of its reply. TorchServe's own limit is 6.5 MB, and JSON can take three times what binary does.
CHUNK_BYTES = 2 << 20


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


def of_one_form(blocks: Iterable[Rows]) -> Iterator[Rows]:
    first = None
    for block in blocks:
        first = first or block[:1]
        if block.form != first.form:
            raise RequestError(f"{block[:1]} is {quote(block.form)}, but {first} is {quote(first.form)}")
        yield block


def _joined(parts: list[Rows]) -> Rows:
    inputs = {
        name: with_array(tensor, np.concatenate([part.inputs[name].numpy() for part in parts]))
        for name, tensor in parts[0].inputs.items()
    }
    kept = {name: list(chain.from_iterable(part.kept[name] for part in parts)) for name in parts[0].kept}
    return Rows(list(chain.from_iterable(part.places for part in parts)), inputs, kept)
