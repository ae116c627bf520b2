"""Makes tensors of a caller's values, and picks the form in which they travel."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from envelopes._codecs import v2
from envelopes._core.datatypes import DTYPES, FLOATS
from envelopes._core.tensor import Parameters, Tensor, arrived_as_text, trusted_tensor


def is_untyped(value: Any) -> bool:
    """Whether `value` is Python's own numbers, which say nothing of their datatype."""
    return type(_first_element(value)) in (int, float) or (isinstance(value, (list, tuple)) and not value)


def input_tensor(name: str, value: Any, declared: str | None) -> Tensor:
    """`declared` is the model's datatype for this input. Only untyped numbers are converted to it."""
    try:
        tensor = Tensor(name, bytes(value) if isinstance(value, bytearray) else value)
        if is_untyped(value):
            natural = "FP32" if tensor.datatype == "FP64" else None
            return Tensor(
                name, value if declared == "BYTES" else tensor, None, declared if declared in DTYPES else natural
            )
    except (TypeError, ValueError) as error:
        raise ValueError(f"input {name!r}, a {type(value).__name__}, cannot be sent: {error}") from None
    if tensor.datatype == "BYTES" and isinstance(_first_element(value), str):
        return trusted_tensor(name, tensor.numpy(), "BYTES", is_text=True)
    return tensor


def request_body(
    tensors: Collection[Tensor], binary: bool, request_id: str | None, parameters: Parameters, outputs: Collection[str]
) -> tuple[bytes, Mapping[str, str]]:
    if not binary:
        for tensor in tensors:
            if tensor.datatype in FLOATS and np.isinf(tensor.numpy()).any():
                raise ValueError(f"input {tensor.name!r} holds an infinity, which JSON cannot carry to this server")
    elif any(map(_is_text, tensors)) and all(map(_is_exact_in_json, tensors)):
        # A row handler gets `str` from JSON and `bytes` from binary, and must get what its caller gave.
        binary, parameters = False, {**parameters, "binary_data_output": True}
    return v2.write_request(tensors, binary=binary, request_id=request_id, parameters=parameters, outputs=outputs)


def _first_element(value: Any) -> Any:
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    if not isinstance(value, Tensor) and getattr(getattr(value, "dtype", None), "kind", "") in ("O", "U", "T"):
        return next(iter(np.asarray(value).flat), None)
    return value


def _is_text(tensor: Tensor) -> bool:
    return tensor.datatype == "BYTES" and arrived_as_text(tensor)


def _is_exact_in_json(tensor: Tensor) -> bool:
    if tensor.datatype in ("FP32", "FP64"):
        return bool(np.isfinite(tensor.numpy()).all())
    return _is_text(tensor) or tensor.datatype == "BOOL" or (tensor.datatype in DTYPES and "INT" in tensor.datatype)
