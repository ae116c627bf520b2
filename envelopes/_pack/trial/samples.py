"""The calls that the sample files make, and the schema that calls and their answers show."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from envelopes._client.input_files import InputFile, read_inputs
from envelopes._pack.errors import PackError
from envelopes._pack.trial.workbench import Call
from envelopes._protocols.csv_reader import sample_columns
from envelopes._schema.enforcement import conforming_inputs
from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.errors import RequestError
from envelopes._tensors.messages import JSON


def sample_calls(files: Sequence[InputFile], takes: Signature) -> list[Call]:
    """An input that is given again makes another call."""
    given = read_inputs(files, takes).tensors
    count = max(map(len, given.values()), default=0)
    return [{name: parts[min(index, len(parts) - 1)] for name, parts in given.items()} for index in range(count)]


def cells_of(file: InputFile) -> dict[str, list[str]]:
    """The columns of a CSV whose header names them; nothing for any other file."""
    try:
        return (
            sample_columns(file.body.decode(), file.csv_header)
            if file.media_type == "text/csv" and not file.name
            else {}
        )
    except RequestError as error:
        raise RequestError(f"{file.label}: {error}") from None


def conforming(calls: Sequence[Call], takes: Signature) -> list[Call]:
    try:
        return [conforming_inputs(call, takes) if takes.specs else call for call in calls]
    except RequestError as error:
        raise PackError(f"--sample-input does not fit: {error}") from None


def observed(calls: Sequence[Call], batched: Collection[str] = ()) -> tuple[TensorSpec, ...]:
    """An axis is variable if the calls differ on it, or if it is axis 0 of a tensor in `batched`."""
    specs = []
    for name, first in calls[0].items():
        tensors = [call[name] for call in calls if name in call]
        if len({(tensor.datatype, len(tensor.shape)) for tensor in tensors}) > 1:
            found = " and ".join(dict.fromkeys(f"{tensor.datatype} {list(tensor.shape)}" for tensor in tensors))
            raise PackError(f"{name!r} is {found} in the samples; they must agree in datatype and rank")
        shape = [sizes[0] if len({*sizes}) == 1 else -1 for sizes in zip(*(tensor.shape for tensor in tensors))]
        specs.append(TensorSpec(name, first.datatype, (-1, *shape[1:]) if shape and name in batched else tuple(shape)))
    return tuple(specs)


def wire_format(files: Sequence[InputFile], specs: Sequence[TensorSpec]) -> str | None:
    """How to read a body that comes with no Content-Type: as the sample, if that was one file."""
    if not files:
        return None
    is_whole = len(specs) == 1 or (len(files) == 1 and not files[0].name)
    return files[0].media_type if is_whole else JSON
