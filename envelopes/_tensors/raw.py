"""v2's raw tensor layout: little-endian numbers in row-major order, or BYTES elements each after its length."""

from __future__ import annotations

import struct
from typing import Union

import numpy as np

from envelopes._tensors.datatypes import DTYPES, Array, Misfit, bytes_array
from envelopes._tensors.tensor import Tensor

Buffer = Union[bytes, bytearray, memoryview]

_LENGTH = struct.Struct("<I")


def read_raw(raw: Buffer, datatype: str, max_elements: int) -> Array:
    """A flat array. Numbers are a view of `raw`. Reading BYTES stops one past `max_elements`."""
    if datatype == "BYTES":
        return _read_elements(raw, max_elements)
    dtype = DTYPES[datatype]
    if len(raw) % dtype.itemsize:
        raise Misfit(f"{len(raw):,} bytes are not a whole number of {datatype} values")
    array = np.frombuffer(raw, dtype)
    if datatype == "BOOL" and array.size and array.view(np.uint8).max() > 1:
        raise Misfit("BOOL data holds a byte other than 0 and 1")
    return array


def write_raw(tensor: Tensor) -> Buffer:
    """A view of the tensor's memory where its layout allows."""
    array = tensor.numpy()
    if tensor.datatype == "BYTES":
        return b"".join([part for element in array.flat for part in (_LENGTH.pack(len(element)), element)])
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _read_elements(raw: Buffer, max_elements: int) -> Array:
    elements: list[bytes] = []
    end = 0
    while end < len(raw) and len(elements) <= max_elements:
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(raw, end)[0] if start <= len(raw) else start
        if end > len(raw):
            raise Misfit(f"BYTES element {len(elements)} is cut short; each element must follow its 4-byte length")
        elements.append(bytes(raw[start:end]))
    return bytes_array(elements, (len(elements),))
