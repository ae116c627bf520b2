"""`Schema`, and the JSON form in which an archive keeps it."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Any

from envelopes._schema import renderings
from envelopes._schema.sample_values import signature_of
from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec
from envelopes._schema.translator import Translator
from envelopes._tensors.datatypes import DTYPES
from envelopes._tensors.errors import ConfigError, quote
from envelopes._tensors.json_reader import read_json
from envelopes._tensors.json_writer import write_json
from envelopes._tensors.raw import read_raw, write_raw
from envelopes._tensors.tensor import Tensor, trusted_tensor
from envelopes._tensors.values import decode_base64

FORMAT_VERSION = 1
ARCHIVE_FILE = "envelopes-schema.json"


class Schema:
    """What a model takes and gives. Each tensor is a `TensorSpec`, or a dict of `name`, `datatype` and `shape`."""

    def __init__(self, inputs: Sequence[Any] | None = None, outputs: Sequence[Any] | None = None) -> None:
        self._takes = Signature.declared(inputs, "envelope.inputs")
        self._gives = Signature.declared(outputs, "envelope.outputs")
        self._example: Mapping[str, Tensor] = {}

    @classmethod
    def from_samples(
        cls,
        sample_input: Any,
        sample_output: Any = None,
        input_translator: Translator | None = None,
        output_translator: Translator | None = None,
    ) -> Schema:
        """Infers names, datatypes, shapes (axis 0 is variable) and default formats from one call's input and output."""
        takes, example = signature_of(sample_input, "input", input_translator)
        return assemble(takes, signature_of(sample_output, "output", output_translator)[0], example)

    @classmethod
    def from_json(cls, text: bytes | str) -> Schema:
        try:
            document = read_json(text.encode() if isinstance(text, str) else text)
            version = document["format_version"]
            if version != FORMAT_VERSION:
                raise ConfigError(
                    f"the schema has format version {quote(version)}, and this release reads up to {FORMAT_VERSION}; "
                    "upgrade torchserve-envelopes"
                )
            return assemble(
                Signature.from_json(document["input"], "input.tensors"),
                Signature.from_json(document["output"], "output.tensors"),
                {entry["name"]: _read_tensor(entry) for entry in document["example"]},
            )
        except ConfigError:
            raise
        except (ValueError, LookupError, TypeError) as error:
            raise ConfigError(f"the schema is damaged: {type(error).__name__}: {error}") from error

    def to_json(self) -> bytes:
        return write_json(
            {
                "format_version": FORMAT_VERSION,
                "input": self._takes.to_json(),
                "output": self._gives.to_json(),
                "example": _write_example(self._example),
            }
        )

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._takes.specs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._gives.specs

    @property
    def example(self) -> Mapping[str, Tensor]:
        """The input sample; empty if the schema was declared."""
        return self._example

    def v2_metadata(self, name: str, versions: Sequence[str] = ()) -> dict[str, Any]:
        metadata = renderings.v2_metadata(self.inputs, self.outputs, name, versions)
        return {**metadata, "parameters": {"table": True}} if self._takes.follows_pandas else metadata

    def signature_def(self) -> dict[str, Any]:
        """TF-Serving's `SignatureDef`, in protobuf's JSON form."""
        return renderings.signature_def(self.inputs, self.outputs)

    def triton_config(self, name: str, max_batch_size: int = 0) -> dict[str, Any]:
        return renderings.triton_config(self.inputs, self.outputs, name, max_batch_size)

    def formats(self) -> dict[str, str | None]:
        """The default media type of each direction, and its translator's import path."""
        return {
            "input": self._takes.media_type,
            "output": self._gives.media_type,
            "input_translator": self._takes.translator_path,
            "output_translator": self._gives.translator_path,
        }

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and (self._takes, self._gives) == (other._takes, other._gives)

    def __hash__(self) -> int:
        return hash((self._takes, self._gives))

    def __repr__(self) -> str:
        return f"<Schema takes {str(self._takes) or 'anything'}; gives {str(self._gives) or 'anything'}>"


def assemble(takes: Signature, gives: Signature, example: Mapping[str, Tensor]) -> Schema:
    schema = Schema()
    schema._takes, schema._gives, schema._example = takes, gives, example
    return schema


def signatures(schema: Schema) -> tuple[Signature, Signature]:
    """What `schema` takes, and what it gives."""
    return schema._takes, schema._gives


def overlaid(base: Schema, declared: Schema) -> Schema:
    """`base`, with each direction that `declared` describes replaced."""
    takes, example = (declared._takes, declared._example) if declared.inputs else (base._takes, base._example)
    return assemble(takes, declared._gives if declared.outputs else base._gives, example)


def _write_example(tensors: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    """Each tensor's raw layout in base64, which is exact and compact."""
    return [
        {
            "name": tensor.name,
            "shape": tensor.shape,
            "datatype": tensor.datatype,
            "parameters": dict(tensor.parameters),
            "raw_base64": base64.b64encode(write_raw(tensor)).decode(),
        }
        for tensor in tensors.values()
    ]


def _read_tensor(entry: dict[str, Any]) -> Tensor:
    name, shape, datatype = entry["name"], entry["shape"], entry["datatype"]
    if type(name) is not str or type(datatype) is not str or type(entry["raw_base64"]) is not str:
        raise TypeError("an example's name, datatype and data must be strings")
    raw = decode_base64(entry["raw_base64"])
    if datatype not in DTYPES:
        return Tensor(name, raw, shape, datatype)
    array = read_raw(raw, datatype, math.prod(shape)).reshape(shape)
    return trusted_tensor(name, array, datatype, dict(entry["parameters"]))
