"""The description of one tensor."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from envelopes._tensors.datatypes import DTYPES, MAX_RANK
from envelopes._tensors.errors import ConfigError, quote
from envelopes._tensors.tensor import Shape

_FIELDS = ("name", "datatype", "shape")
# Other tools' names for our datatypes. Taken as a model's own, they would quietly turn numbers into opaque bytes.
_LOOKALIKES = {
    **{dtype.name.upper(): datatype for datatype, dtype in DTYPES.items()},
    **{"FLOAT": "FP32", "DOUBLE": "FP64", "HALF": "FP16", "INT": "INT64", "LONG": "INT64", "BOOLEAN": "BOOL"},
    **{"STRING": "BYTES", "STR": "BYTES", "TEXT": "BYTES", "BYTE": "BYTES"},
}


@dataclass(frozen=True)
class TensorSpec:
    """A size of -1 stands for any size."""

    name: str
    datatype: str
    shape: Shape

    @classmethod
    def from_json(cls, entry: Any, where: str) -> TensorSpec:
        if not isinstance(entry, Mapping):
            raise ConfigError(f"{where} must have a name, a datatype and a shape, not be {quote(entry)}")
        for key in {*entry, *_FIELDS}:
            if key not in _FIELDS or key not in entry:
                problem = "lacks" if key in _FIELDS else "has the unknown key"
                raise ConfigError(f"{where} {problem} {quote(key)}; it takes a name, a datatype and a shape")
        name, datatype, shape = (entry[key] for key in _FIELDS)
        if not isinstance(name, str) or not name:
            raise ConfigError(f"{where}: the name must be a string, not {quote(name)}; put it in quotes")
        if not isinstance(datatype, str) or not datatype:
            raise ConfigError(f"{where}: the datatype must be a string such as FP32, not {quote(datatype)}")
        bare = datatype.upper().removeprefix("TYPE_").removeprefix("DT_").removeprefix("TORCH.")
        if datatype.upper() in DTYPES:
            datatype = datatype.upper()
        elif bare in DTYPES or bare in _LOOKALIKES:
            raise ConfigError(f"{where}: write the datatype {quote(datatype)} as {_LOOKALIKES.get(bare, bare)}")
        is_shape = isinstance(shape, (list, tuple)) and all(type(size) is int and size >= -1 for size in shape)
        if not is_shape or len(shape) > MAX_RANK:
            raise ConfigError(f"{where}: the shape must be a list of sizes, with -1 for any size, not {quote(shape)}")
        return cls(name, datatype, tuple(shape))

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "datatype": self.datatype, "shape": list(self.shape)}

    @property
    def is_opaque(self) -> bool:
        return self.datatype not in DTYPES

    def fits(self, shape: Shape) -> bool:
        if len(shape) != len(self.shape):
            return False
        for want, size in zip(self.shape, shape):  # noqa: SIM110, since this runs for every request and `all` is slower
            if want != size and want != -1:
                return False
        return True

    def __str__(self) -> str:
        return f"{self.name!r} ({self.datatype} {list(self.shape)})"
