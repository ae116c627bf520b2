"""One entry of a v2 message's `inputs` or `outputs`, read and written."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Collection
from typing import Any

from envelopes._tensors.datatypes import DTYPES, MAX_RANK, Array, Misfit, bytes_array
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.json_reader import NumberBlock, detached
from envelopes._tensors.json_writer import writable
from envelopes._tensors.limits import check_empty_shapes, check_row_count
from envelopes._tensors.raw import Buffer, read_raw, write_raw
from envelopes._tensors.settings import Settings
from envelopes._tensors.tensor import NO_PARAMETERS, Parameters, Shape, Tensor, holds_json, trusted_tensor
from envelopes._tensors.values import decode_base64, flat_numbers, text_count, to_array

ENTRY_KEYS = frozenset({"name", "shape", "datatype", "data", "parameters"})
UNLIMITED = Settings(max_request_bytes=2**62, max_inputs=2**62, max_rows=2**62)

_PARAMETER_TYPES = frozenset({bool, int, float, str})
_INTEGERS = frozenset({int})


class BinarySection:
    """The bytes after a message's JSON, which its tensors take in order."""

    def __init__(self, data: memoryview | None) -> None:
        self._data = data
        self._position = 0

    @property
    def unclaimed(self) -> int:
        return 0 if self._data is None else len(self._data) - self._position

    def take(self, size: Any) -> memoryview:
        if type(size) is not int or size < 0:
            raise Misfit(f"binary_data_size must be a count of bytes, not {quote(size)}")
        if self._data is None and size:
            raise Misfit("it has a binary_data_size, but there is no Inference-Header-Content-Length header")
        if size > self.unclaimed:
            raise Misfit(
                f"binary_data_size is {quote(size)}, but only {self.unclaimed:,} bytes are left in the body; "
                "check it, and Inference-Header-Content-Length"
            )
        self._position += size
        return (self._data or memoryview(b""))[self._position - size : self._position]


NO_BINARY = BinarySection(None)


def read_parameters(value: Any) -> dict[str, Any]:
    """A fresh dict, without the parameters that are `null`."""
    if type(value) is not dict:
        raise Misfit(f"parameters must be an object, not {quote(detached(value))}")
    parameters = {key: item for key, item in value.items() if item is not None}
    for key, item in parameters.items():
        if type(item) not in _PARAMETER_TYPES:
            raise Misfit(f"parameter {quote(key)} must be a boolean, a number or a string")
    return parameters


def refuse_shared_memory(parameters: Parameters) -> None:
    """Ignored, it would leave a caller reading a region that nothing has written."""
    if "shared_memory_region" in parameters:
        raise Misfit("Triton's shared memory extension is not supported; let the data travel in the body")


def read_tensor(
    entry: Any, role: str, binary: BinarySection, limits: Settings, opaque: Collection[str] | None
) -> Tensor:
    """`opaque` lists the datatypes that the model adds to the protocol's; None admits any."""
    if type(entry) is not dict:
        raise RequestError(
            f"each of {role}s must be an object with name, shape, datatype and data, not {quote(detached(entry))}"
        )
    name, datatype, data, sizes = entry.get("name"), entry.get("datatype"), entry.get("data"), entry.get("shape")
    if type(data) is list:
        if type(name) is str and name and type(datatype) is str and type(sizes) is list and "parameters" not in entry:
            numbers = flat_numbers(data, sizes, datatype)
            if numbers is not None:
                return trusted_tensor(name, numbers, datatype, NO_PARAMETERS, True)
        check_row_count(text_count(data), limits)
    if type(name) is not str or not name:
        raise RequestError(f"each of {role}s needs a name that is a string, not {quote(detached(name))}")
    try:
        if type(datatype) is not str or datatype not in DTYPES:
            datatype = _unusual_datatype(datatype, opaque)
        shape = _read_shape(sizes)
        parameters: Any = entry.get("parameters")
        if parameters is None:
            parameters = NO_PARAMETERS
        else:
            parameters = read_parameters(parameters)
            refuse_shared_memory(parameters)
        is_text = "binary_data_size" not in parameters
        if is_text:
            array = _from_json(data, datatype)
        else:
            if data is not None and data != []:
                raise Misfit("it has both data and a binary_data_size")
            raw = binary.take(parameters.pop("binary_data_size"))
            if datatype not in DTYPES:
                return _opaque_tensor(name, raw, shape, datatype)
            array = read_raw(raw, datatype, limits.max_rows)
        if datatype == "BYTES":
            check_row_count(array.size, limits)
        if array.shape != shape:
            array = _reshaped(name, array, shape, sizes == -1, limits)
        if datatype == "BYTES" and parameters.get("content_type") == "base64":
            del parameters["content_type"]
            array, is_text = bytes_array([decode_base64(element) for element in array.flat], array.shape), False
    except Misfit as problem:
        raise RequestError(f"{role} {quote(name)}: {problem}") from None
    return trusted_tensor(name, array, datatype, parameters, is_text)


def write_tensor(tensor: Tensor, binary: list[Buffer] | None, inline_objects: bool = False) -> dict[str, Any]:
    """The tensor's entry. Its data is appended to `binary` if that is a list."""
    entry: dict[str, Any] = {"name": tensor.name, "shape": tensor.shape, "datatype": tensor.datatype}
    parameters: Parameters = tensor.parameters
    if binary is not None:
        binary.append(write_raw(tensor))
        parameters = {**parameters, "binary_data_size": len(binary[-1])}
    elif tensor.datatype == "BYTES":
        elements = tensor.numpy().ravel().tolist()
        if inline_objects and holds_json(tensor):
            return {**entry, "data": [json.loads(element) for element in elements]}
        try:
            entry["data"] = [element.decode() for element in elements]
        except UnicodeDecodeError:
            entry["data"] = [base64.b64encode(element).decode() for element in elements]
            parameters = {**parameters, "content_type": "base64"}
    elif tensor.datatype in DTYPES:
        flat = tensor.numpy().ravel()
        entry["data"] = writable(flat) if tensor.datatype in ("FP16", "BF16") else flat
    else:
        raise RequestError(
            f"{quote(tensor.name)} is {tensor.datatype}, which travels in binary only; set binary_data_output"
        )
    if parameters:
        entry["parameters"] = dict(parameters)
    return entry


def _unusual_datatype(datatype: Any, opaque: Collection[str] | None) -> str:
    if type(datatype) is not str:
        raise Misfit(
            "it has no datatype" if datatype is None else f"datatype {quote(detached(datatype))} is not a string"
        )
    for known in (*DTYPES, *([datatype] if opaque is None else opaque)):
        if known.upper() == datatype.upper():
            return known
    raise Misfit(f"datatype {quote(datatype)} is not one of {', '.join([*DTYPES, *(opaque or ())])}")


def _read_shape(shape: Any) -> Shape:
    if type(shape) is not list:
        if shape is None:
            raise Misfit("it has no shape")
        shape = [shape] if type(shape) is not NumberBlock else shape.tolist()
    if len(shape) > MAX_RANK:
        raise Misfit(f"its shape has {len(shape)} dimensions, and the most is {MAX_RANK}")
    if not _INTEGERS.issuperset(map(type, shape)):
        shape = [int(size) if type(size) is float and size.is_integer() else size for size in shape]
        if not _INTEGERS.issuperset(map(type, shape)):
            raise Misfit(f"its shape must be a list of whole numbers, not {quote(detached(shape))}")
    if shape and max(shape) >= 2**63:
        raise Misfit("its shape has a size past 64 bits")
    if shape and min(shape) < 0 and [size for size in shape if size < 0] != [-1]:
        raise Misfit(f"its shape {quote(shape)} may have no negative size but a single -1")
    return tuple(shape)


def _from_json(data: Any, datatype: str) -> Array:
    if datatype not in DTYPES:
        raise Misfit(f"{datatype} travels in binary only; send it with a binary_data_size")
    if data is None:
        raise Misfit("it has no data")
    return to_array(data, datatype)


def _reshaped(name: str, array: Array, shape: Shape, is_any_shape: bool, limits: Settings) -> Array:
    count = array.size
    if is_any_shape and array.ndim:
        return array
    if -1 in shape:
        rest = -math.prod(shape)
        if not rest or count % rest:
            raise Misfit(f"{count:,} elements do not fill the shape {quote(list(shape))}")
        shape = tuple(count // rest if size == -1 else size for size in shape)
    elif count == 1 and array.dtype == object and len(shape) == 1 and shape[0] in _text_lengths(array.flat[0]):
        shape = (1,)  # TorchServe's samples give a string's length as its shape
    if math.prod(shape) != count:
        raise Misfit(
            f"its shape {quote(list(shape))} needs {quote(math.prod(shape))} elements, but the data has {count}"
        )
    if array.ndim > 1 and array.shape != shape[: None if count else array.ndim]:
        raise Misfit(f"its data is nested as {list(array.shape)}, but its shape is {list(shape)}")
    if not count:
        check_empty_shapes({name: shape}, limits)
    return array.reshape(shape)


def _text_lengths(element: bytes) -> tuple[int, int]:
    return len(element), len(element.decode(errors="replace"))


def _opaque_tensor(name: str, raw: memoryview, shape: Shape, datatype: str) -> Tensor:
    if -1 in shape or math.prod(shape) > 8 * len(raw):
        raise Misfit(f"{len(raw):,} bytes cannot hold the shape {quote(list(shape))} in {datatype}")
    return Tensor(name, raw, shape, datatype)
