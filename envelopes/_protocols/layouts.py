"""What is kept of a small request, for the next one that differs from it only in its id and its values.

Callers repeat themselves, and checking a small request costs several times as much as reading its values. So a codec
may split a message into its id, its data, and its head, which is all the rest. A `Layout` holds what followed from
the head. It has no rules of its own: it is kept only if it reads the first request, and writes the first reply of
each shape, exactly as the codec did. Whatever it declines goes through the codec, which alone words errors.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Callable, NamedTuple

import numpy as np

from envelopes._protocols.model import Model
from envelopes._schema.signature import Signature
from envelopes._tensors.datatypes import DATATYPES, DTYPES, Array, bytes_array
from envelopes._tensors.messages import Reply, Request
from envelopes._tensors.values import NUMBERS, STRUCT_CODES

Spec = tuple[str, str, tuple[int, ...]]  # a tensor's name, datatype and shape
Split = tuple[bytes, str, list[Any]]  # a head, an id, and each input's data: a flat list, or a buffer
Writer = Callable[[str, list[Array]], Reply]  # takes the id, and the outputs in contiguous memory

MAX_BYTES = 4096  # of a request's JSON. Past this, the checks are a small part of the work.
MAX_RAW_BYTES = 1 << 20  # the same for a request with raw tensors
_MAX_OUTPUT_BYTES = 1 << 20  # of a run
_MOST_WRITERS = 64
_LISTED = frozenset({*STRUCT_CODES, "BYTES"})
_BUFFERS = (bytes, bytearray, memoryview)
_UNCHECKED = frozenset(DTYPES) - {"BOOL", "BYTES"}  # any bytes of the right length are values of these


class Codec(NamedTuple):
    """The `reply_options` of its requests must have `wanted`, and `for_id`, which gives a copy with another id."""

    split: Callable[[Any, Mapping[str, str]], Split | None]  # takes a body, which it leaves as it is, and headers
    declared: Callable[[bytes], Sequence[Spec] | None]  # a head's inputs; None if it may stand for others too
    writer: Callable[[Any, Sequence[Spec], Model], Writer | None]  # takes the reply options and the outputs


class Layout:
    """`row_count` and `key` are the batcher's."""

    def __init__(self, codec: Codec, request: Request, row_count: int, key: Hashable) -> None:
        self.row_count = row_count
        self.key = key
        self.writers: dict[Hashable, tuple[Writer, list[str]] | None] = {}  # by a run's form; with what each writes
        self._codec = codec
        self._request = request._replace(inputs={})
        self._inputs: list[tuple[str, Any, Any, Any]] = []

    def learn_inputs(self, split: Split, arrays: Mapping[str, Any], takes: Signature) -> bool:
        """Whether it can be kept. `arrays` are those that the handler got for the request.

        What becomes of an input whose datatype is not the schema's may depend on its values.
        """
        head, _, data = split
        declared = self._codec.declared(head)
        if not declared or list(arrays) != [name for name, _, _ in declared]:
            return False
        for (name, datatype, shape), one in zip(declared, data):
            array, is_list = arrays[name], type(one) is list
            if type(array) is not np.ndarray or takes.datatype_of(name) not in (None, datatype):
                return False
            if DATATYPES.get(array.dtype) != datatype or not 0 < array.size == math.prod(shape):
                return False
            if datatype not in (_LISTED if is_list else _UNCHECKED):
                return False
            pack = struct.Struct(f"={array.size}{STRUCT_CODES[datatype]}").pack if datatype in STRUCT_CODES else None
            self._inputs.append((name, array.shape, array.dtype, pack if is_list else array.nbytes))
        own = self.arrays(data)
        return own is not None and all(_contents(own[name]) == _contents(array) for name, array in arrays.items())

    def arrays(self, data: list[Any]) -> dict[str, Array] | None:
        arrays = {}
        for (name, shape, dtype, size), one in zip(self._inputs, data):
            if type(size) is int:
                if type(one) not in _BUFFERS or len(one) != size:
                    return None
            elif size is None:  # an empty text may stand for a missing one
                if type(one) is not list or set(map(type, one)) != {str} or "" in one or len(one) != math.prod(shape):
                    return None
                arrays[name] = bytes_array([text.encode() for text in one], shape)
                continue
            elif type(one) is not list or not NUMBERS.issuperset(map(type, one)):
                return None
            else:
                try:  # this checks the count, the ranges, and that no float stands for an integer
                    one = bytearray(size(*one))
                except (struct.error, OverflowError):
                    return None
            arrays[name] = np.ndarray(shape, dtype, one)
        return arrays if len(data) == len(arrays) == len(self._inputs) else None

    def request(self, id: str) -> Request:
        """Without its inputs."""
        return self._request._replace(reply_options=self._request.reply_options.for_id(id))

    def learn_reply(self, form: Hashable, outputs: Mapping[str, Array], id: str, reply: Reply, model: Model) -> None:
        if len(self.writers) < _MOST_WRITERS:
            options = self._request.reply_options
            names = [one.name for one in options.wanted] or list(outputs)
            specs = [(name, DATATYPES[outputs[name].dtype], outputs[name].shape) for name in names]
            is_as_declared = all(
                model.gives.datatype_of(name) in (None, DATATYPES[array.dtype]) for name, array in outputs.items()
            )
            write = self._codec.writer(options, specs, model) if is_as_declared else None
            is_same = write and write(id, [outputs[name] for name in names]) == reply
            self.writers[form] = (write, names) if write and is_same else None


def form_of(outputs: Mapping[str, Any], is_cut: bool) -> Hashable | None:
    """All that a writer takes for granted of a run's outputs. None unless they are small arrays of numbers."""
    form: tuple[Any, ...] = (is_cut,)
    for name, array in outputs.items():
        if type(array) is not np.ndarray or not array.ndim or not array.flags.c_contiguous:
            return None
        if not 0 < array.nbytes <= _MAX_OUTPUT_BYTES or DATATYPES.get(array.dtype, "BYTES") == "BYTES":
            return None
        form += (name, array.dtype, array.shape[is_cut:])
    return form


def _contents(array: Array) -> Any:
    return array.tolist() if array.dtype == object else array.tobytes()


def byte_count(spec: Spec) -> int:
    return math.prod(spec[2]) * DTYPES[spec[1]].itemsize
