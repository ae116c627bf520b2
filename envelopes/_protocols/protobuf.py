"""The gRPC messages, and as much of protobuf's wire format as it takes to pass a large tensor without copying it.

The plugin has no protobuf, so it is imported only when a message is first needed. The classes come from what
`scripts/compile-protos` made of proto/*.proto, in a pool of our own. Generated code would claim their names in the
default pool, where tritonclient's and TensorFlow's stubs claim them too, and would tie us to one protobuf release.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from importlib.resources import files
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np

from envelopes._tensors.datatypes import DTYPES, Array, bytes_array, convert
from envelopes._tensors.errors import LimitError, RequestError
from envelopes._tensors.raw import Buffer

DESCRIPTOR_SET = files("envelopes._protocols") / "proto" / "descriptors.binpb"
SKIMMED_FROM = 1 << 13  # bytes; a smaller message is quicker to parse than to skim

_MOST_FIELDS = 1 << 16
_VARINT, _FIXED64, _LENGTH, _FIXED32 = 0, 1, 2, 5
# Protobuf has no narrow integers, so these travel in a wider field, and may overflow.
_WIDENED = frozenset({"INT8", "INT16", "UINT8", "UINT16"})


@cache
def messages() -> Any:
    """A namespace with a class for each message, and their `pool`."""
    from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory, wrappers_pb2

    pool, classes = descriptor_pool.DescriptorPool(), {}
    for imported in (any_pb2, wrappers_pb2):
        pool.AddSerializedFile(imported.DESCRIPTOR.serialized_pb)
    for file in descriptor_pb2.FileDescriptorSet.FromString(DESCRIPTOR_SET.read_bytes()).file:
        for name, described in pool.AddSerializedFile(file.SerializeToString()).message_types_by_name.items():
            classes[name] = message_factory.GetMessageClass(described)
    return SimpleNamespace(pool=pool, **classes)


def parsed(message_type: Any, data: Buffer) -> Any:
    try:
        return message_type.FromString(data if type(data) is bytes else memoryview(data))
    except Exception as error:
        from google.protobuf.message import DecodeError

        if isinstance(error, (DecodeError, UnicodeDecodeError)):
            raise _malformed() from None
        raise


def field(number: int, value: bytes) -> bytes:
    """A field of bytes, text or a message. Fields that are put one after another make a message."""
    return field_start(number, len(value)) + value


def field_start(number: int, length: int) -> bytes:
    """What goes before the value, in a field whose number is under 16."""
    start = [number << 3 | _LENGTH]
    while length > 0x7F:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    start.append(length)
    return bytes(start)


def first_field(start: bytes) -> bytes:
    """As much of field 1 as is in the start of a message. Encoders write fields in order, though they need not."""
    if start[:1] != field_start(1, 0)[:1] or len(start) < 2:
        return b""
    length, used = _varint(start, 1)
    return start[used : used + length]


def last_field(start: Buffer, size: int, number: int) -> tuple[bytes, int] | None:
    """A quick way through the usual large message, which has short fields and then one of this number to its end.

    It gives those before it, and where its value starts.
    """
    position, last_tag = 0, number << 3 | _LENGTH
    while position + 6 < len(start) and position < SKIMMED_FROM:
        tag, length = start[position], start[position + 1]
        if tag == last_tag:
            length, used = _varint(start, position + 1)
            return (bytes(start[:position]), used) if used + length == size else None
        if tag & 0x87 != _LENGTH or length > 0x7F:
            break
        position += 2 + length
    return None


def only_fields(parts: Sequence[Buffer], numbers: Collection[int]) -> tuple[bytes, set[int]]:
    """The message that is in `parts` with no fields but these, and the numbers of the others, which are not touched."""
    ends, kept, others = list(accumulate(map(len, parts))), [], set()
    for tag, start, _, end in _fields(parts, ends):
        if tag >> 3 in numbers:
            kept.append(_cut(parts, ends, start, end))
        else:
            others.add(tag >> 3)
    return b"".join(kept), others


def without_field(data: Buffer, number: int) -> tuple[Buffer, list[memoryview]]:
    """The rest of the message, and a view of each value of one repeated field of bytes."""
    view, rest, values = memoryview(data), [], []
    for tag, start, value_start, end in _fields([view], [len(view)]):
        if tag == number << 3 | _LENGTH:
            values.append(view[value_start:end])
        else:
            rest.append(view[start:end])
    return b"".join(rest) if values else data, values


def read_values(values: Sequence[Any], datatype: str) -> Array:
    """A repeated field as a flat array. Raises `Misfit`."""
    if datatype == "BYTES":
        return bytes_array(list(values), (len(values),))
    return convert(np.array(values, np.int64 if datatype in _WIDENED else DTYPES[datatype]), datatype)


def write_values(message: Any, name: str, array: Array) -> None:
    """Fills a repeated field."""
    if array.dtype in (np.float32, np.float64):  # on the wire, these are just their memory
        message.MergeFromString(field(message.DESCRIPTOR.fields_by_name[name].number, array.tobytes()))
    else:
        getattr(message, name).extend(array.ravel().tolist())


def _fields(parts: Sequence[Buffer], ends: Sequence[int]) -> Iterator[tuple[int, int, int, int]]:
    """Each outermost field's tag, where it starts, where its value starts and where it ends."""
    start, size = 0, ends[-1] if ends else 0
    for _ in range(_MOST_FIELDS):
        if start == size:
            return
        head = _cut(parts, ends, start, min(start + 20, size))
        tag, used = _varint(head, 0)
        kind = tag & 7
        if kind in (_VARINT, _LENGTH):
            value, used = _varint(head, used)
            length = value if kind == _LENGTH else 0
        elif kind in (_FIXED64, _FIXED32):
            length = 8 if kind == _FIXED64 else 4
        else:
            raise _malformed()
        end = start + used + length
        if end > size:
            raise _malformed()
        yield tag, start, start + used, end
        start = end
    if start < size:
        raise LimitError("the count of the message's fields", None, _MOST_FIELDS)


def _varint(data: Buffer, start: int) -> tuple[int, int]:
    value = shift = 0
    for byte in data[start : start + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, start + shift // 7
    raise _malformed()


def _cut(parts: Sequence[Buffer], ends: Sequence[int], start: int, stop: int) -> Buffer:
    index = bisect_right(ends, start)
    offset = ends[index] - len(parts[index])
    if stop <= ends[index]:
        return parts[index][start - offset : stop - offset]
    last = bisect_right(ends, stop - 1)
    tail = parts[last][: stop - ends[last - 1]]
    return b"".join([parts[index][start - offset :], *parts[index + 1 : last], tail])


def _malformed() -> RequestError:
    return RequestError("the request is not the protobuf message that this method takes")
