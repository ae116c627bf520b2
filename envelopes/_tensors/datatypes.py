"""The protocol's datatypes, and conversions between them that never change a value silently."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from envelopes._tensors.errors import quote

Array = NDArray[Any]

MAX_RANK = 32
EXACT_FLOATS = 2.0**53  # from here on, a Python float no longer tells one whole number from the next
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("bool"),
    "UINT8": np.dtype("uint8"),
    "UINT16": np.dtype("uint16"),
    "UINT32": np.dtype("uint32"),
    "UINT64": np.dtype("uint64"),
    "INT8": np.dtype("int8"),
    "INT16": np.dtype("int16"),
    "INT32": np.dtype("int32"),
    "INT64": np.dtype("int64"),
    "FP16": np.dtype("float16"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "FP32": np.dtype("float32"),
    "FP64": np.dtype("float64"),
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
FLOATS = frozenset({"FP16", "BF16", "FP32", "FP64"})
INTEGER_RANGES = {
    datatype: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    for datatype, dtype in DTYPES.items()
    if "INT" in datatype
}


class Misfit(ValueError):
    """Values do not fit a datatype or a shape. Whoever catches this adds the tensor's name."""

    index = 0
    problem = ""

    @classmethod
    def at(cls, index: int, value: object, problem: str) -> Misfit:
        misfit = cls(f"element {index}, {quote(value)}, {problem}")
        misfit.index, misfit.problem = index, problem
        return misfit


def convert(array: Array, datatype: str) -> Array:
    """`array` as `datatype`. Floats may round; overflow and fractions raise `Misfit`."""
    dtype = DTYPES[datatype]
    if array.dtype == dtype:
        return array
    source = DATATYPES[array.dtype]
    if "BYTES" in (source, datatype):
        raise Misfit(f"{source} cannot be converted to {datatype}")
    if source == "BF16":
        array = array.astype(np.float32)
    if datatype in FLOATS:
        with np.errstate(over="ignore", invalid="ignore"):
            converted = array.astype(dtype)
        infinite = np.isinf(converted)
        if infinite.any():
            _refuse_any(array, infinite & ~np.isinf(array), f"overflows {datatype}")
        return converted
    if source in FLOATS:
        _refuse_any(
            array, ~np.isfinite(array) | (array != np.trunc(array)), f"is not a whole number, as {datatype} needs"
        )
    if array.size:
        low, high = INTEGER_RANGES.get(datatype, (0, 1))
        for index in (int(array.argmin()), int(array.argmax())):
            value = array.flat[index].item()  # Python compares big integers with floats exactly; numpy rounds
            if not low <= value <= high:
                raise Misfit.at(index, value, f"overflows {datatype}")
    return array.astype(dtype)


def _refuse_any(array: Array, faulty: Array, problem: str) -> None:
    if faulty.any():
        index = int(faulty.argmax())
        raise Misfit.at(index, array.flat[index].item(), problem)


def bytes_array(elements: list[bytes], shape: tuple[int, ...]) -> Array:
    """An object array, because numpy's own string types drop trailing zeros."""
    array = np.empty(len(elements), object)
    array[:] = elements
    return array.reshape(shape)


def python_values(array: Array) -> Any:
    """Nested lists of Python's own numbers, which `tolist` does not give for BF16 in every version."""
    return (array.astype(np.float32) if array.dtype == DTYPES["BF16"] else array).tolist()
