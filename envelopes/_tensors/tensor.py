"""A named, typed view of someone else's memory."""

from __future__ import annotations

import builtins
import math
import sys
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar, Union

import numpy as np

from envelopes._tensors.datatypes import DATATYPES, DTYPES, INTEGER_RANGES, Array, bytes_array, convert
from envelopes._tensors.series import is_series, series_array
from envelopes._tensors.values import to_array

Parameter = Union[bool, int, float, str]
Parameters = Mapping[str, Parameter]
Shape = tuple[int, ...]

NO_PARAMETERS: Parameters = MappingProxyType({})
JSON_CONTENT: Parameters = MappingProxyType({"content_type": "json"})

_Value = TypeVar("_Value")


class Outputs(dict[str, _Value]):
    """Outputs by name, with the response's `parameters`."""

    parameters: Parameters = NO_PARAMETERS

    def __init__(self, outputs: Mapping[str, _Value], parameters: Parameters = NO_PARAMETERS) -> None:
        dict.__init__(self, outputs)
        if parameters:
            self.parameters = parameters


class Tensor:
    """Wraps a buffer, array or torch tensor without copying it, and infers what is not given.

    A plain buffer is read as raw little-endian `datatype`. Typed data of another datatype is converted, which
    copies. A datatype outside the protocol's 14 is opaque: it needs a shape, and its data stays raw bytes.
    """

    __slots__ = ("_data", "_is_text", "datatype", "name", "parameters", "shape")

    name: str
    datatype: str
    shape: Shape
    parameters: Parameters
    _data: Any
    _is_text: bool

    def __init__(self, name: str, data: Any, shape: Sequence[int] | None = None, datatype: str | None = None) -> None:
        self.name = name
        self.parameters = NO_PARAMETERS
        self._is_text = isinstance(data, str)
        if isinstance(data, Tensor):
            shape, datatype = data.shape if shape is None else shape, datatype or data.datatype
            self.parameters, self._is_text, data = data.parameters, data._is_text, data._data
        if datatype is not None and datatype.upper() in DTYPES:
            datatype = datatype.upper()
        elif datatype is not None:
            if shape is None:
                raise ValueError(f"{datatype!r} is not one of the protocol's datatypes; an opaque tensor needs a shape")
            self._data, self.shape, self.datatype = _raw_bytes(data), tuple(map(int, shape)), datatype
            return
        if is_torch_tensor(data) and data.device.type != "cpu":
            own_datatype = _torch_datatype(data)
            if datatype in (None, own_datatype):
                self._data = data if shape is None else data.reshape(tuple(shape))
                self.shape, self.datatype = tuple(self._data.shape), own_datatype
                return
        array = _as_array(data, datatype)
        self._data = array if shape is None else array.reshape(tuple(shape))
        self.shape, self.datatype = self._data.shape, DATATYPES[array.dtype]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def numpy(self) -> Array:
        """The data as an array: BYTES as objects, an opaque datatype as flat UINT8. Only device memory is copied."""
        data = self._data
        return data if type(data) is np.ndarray else _from_torch(data)

    def torch(self) -> Any:
        """The data as a torch tensor on the same memory."""
        import torch

        if is_torch_tensor(self._data):
            return self._data
        if self.datatype == "BYTES":
            raise TypeError("torch has no type for BYTES")
        if self.datatype == "BF16":
            return torch.from_numpy(self._data.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(self._data)

    def memoryview(self) -> builtins.memoryview:
        """The data as a buffer on the same memory. BF16, which buffers cannot describe, appears as UINT16."""
        if self.datatype == "BYTES":
            raise TypeError("BYTES elements are separate objects, not one buffer")
        array = self.numpy()
        return (array.view(np.uint16) if self.datatype == "BF16" else array).data

    def tobytes(self) -> bytes:
        return self.memoryview().tobytes()

    __bytes__ = tobytes

    def __buffer__(self, flags: int) -> builtins.memoryview:
        return self.memoryview()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        exporter = self.torch().detach() if self.datatype == "BF16" or is_torch_tensor(self._data) else self._data
        return exporter.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._data.__dlpack_device__()

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, shape={list(self.shape)}, datatype={self.datatype!r})"


def trusted_tensor(
    name: str, array: Array, datatype: str, parameters: Parameters = NO_PARAMETERS, is_text: bool = False
) -> Tensor:
    """Skips inference, for an array that is known to match `datatype`. `is_text` says that BYTES arrived as strings."""
    tensor = object.__new__(Tensor)
    tensor.name = name
    tensor.datatype = datatype
    tensor.shape = array.shape
    tensor.parameters = parameters
    tensor._data = array
    tensor._is_text = is_text
    return tensor


def with_array(tensor: Tensor, array: Array) -> Tensor:
    """`tensor` with other data: reshaped, sliced or converted."""
    return trusted_tensor(tensor.name, array, DATATYPES[array.dtype], tensor.parameters, tensor._is_text)


def arrived_as_text(tensor: Tensor) -> bool:
    return tensor._is_text


def holds_json(tensor: Tensor) -> bool:
    return tensor.datatype == "BYTES" and tensor.parameters.get("content_type") == "json"


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # if torch was never imported, nothing is one of its tensors
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    """Of numpy, torch, pandas or any other library. Neither a scalar nor a table is one."""
    kind = type(value)
    if not hasattr(kind, "__array__") or hasattr(kind, "columns"):
        return False
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def _torch_datatype(tensor: Any) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    for datatype, dtype in DTYPES.items():
        if dtype.name == name:
            return datatype
    raise TypeError(f"the protocol has no datatype for {tensor.dtype}")


def _from_torch(tensor: Any) -> Array:
    host = tensor.detach().cpu()
    if _torch_datatype(tensor) == "BF16":
        return np.asarray(host.view(sys.modules["torch"].int16).numpy()).view(DTYPES["BF16"])
    return np.asarray(host.resolve_neg().numpy())


def _raw_bytes(data: Any) -> Array:
    if is_torch_tensor(data):
        data = data.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8).numpy()
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    return np.frombuffer(data, np.uint8)


def _as_array(data: Any, datatype: str | None) -> Array:
    if isinstance(data, (bytes, bytearray, memoryview)):
        if datatype == "BYTES" or (datatype is None and isinstance(data, bytes)):
            return bytes_array([bytes(data)], (1,))
        if datatype is not None and memoryview(data).format in "Bbc" and memoryview(data).ndim == 1:
            return np.frombuffer(data, DTYPES[datatype])
    if isinstance(data, str):
        data = [data]
    if is_torch_tensor(data):
        array = _from_torch(data)
    elif isinstance(data, (list, tuple)):
        array = _from_sequence(data, datatype)
    elif is_series(data):
        array = series_array(data)
        if array.dtype == object and array.size:
            if any(value is None for value in array):
                raise TypeError("it has a missing value, and floats cannot hold the others")
            array = _from_sequence(array.tolist(), datatype)
    elif hasattr(data, "__dlpack__") and not hasattr(data, "__array__"):
        array = np.from_dlpack(data)
    else:
        array = np.asarray(data)
    if array.dtype.kind in "OSUT":
        array = _as_bytes_array(array)
    elif not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in DATATYPES:
        raise TypeError(f"the protocol has no datatype for {array.dtype}")
    return array if datatype is None else convert(array, datatype)


def _from_sequence(data: Sequence[Any], datatype: str | None) -> Array:
    leaf: Any = data
    while isinstance(leaf, (list, tuple)) and leaf:
        leaf = leaf[0]
    if datatype == "BYTES" or isinstance(leaf, (str, bytes, bytearray)):
        return np.array(data, object)
    array = np.array(data)
    if array.dtype.kind in "SU":
        raise TypeError("strings and numbers are mixed")
    if array.dtype.kind == "f" and datatype in INTEGER_RANGES and array.size and np.abs(array).max() >= 2**53:
        return to_array(np.array(data, object).tolist(), datatype)  # numpy has rounded integers that stand by floats
    if array.dtype.kind == "f" and array.size and array.max() >= 2**63:
        # numpy makes floats of integers that straddle the top of INT64
        exact = np.array(data, object)
        if all(type(value) is int and 0 <= value < 2**64 for value in exact.flat):
            return exact.astype(np.uint64)
    return array


def _as_bytes_array(array: Array) -> Array:
    elements = array.ravel().tolist()
    kinds = set(map(type, elements))
    if array.dtype == object and kinds <= {bytes}:
        return array
    if not all(issubclass(kind, (str, bytes, bytearray)) for kind in kinds):
        raise TypeError("elements must be all numbers, or all str and bytes, and nested evenly")
    return bytes_array([one.encode() if isinstance(one, str) else bytes(one) for one in elements], array.shape)
