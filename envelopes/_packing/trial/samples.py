"""The calls that the sample files make, and the schema that calls and their answers show."""

from __future__ import annotations

import contextlib
import csv
from collections.abc import Collection, Mapping, Sequence

from envelopes._client.input_files import InputFile, read_inputs
from envelopes._core.errors import RequestError
from envelopes._core.messages import JSON
from envelopes._packing.errors import PackError
from envelopes._packing.trial.workbench import Call
from envelopes._schema.enforcement import conforming_inputs
from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec


def sample_calls(files: Sequence[InputFile], takes: Signature) -> list[Call]:
    """An input that is given again makes another call."""
    given = read_inputs(files, takes).tensors
    count = max(map(len, given.values()), default=0)
    return [{name: parts[min(index, len(parts) - 1)] for name, parts in given.items()} for index in range(count)]


def columns_of(file: InputFile) -> Signature:
    """The columns of a CSV whose first row names them; nothing for any other file."""
    if file.media_type != "text/csv" or file.name:
        return Signature()
    header = file.body.decode().strip().splitlines()[:1]
    cells = max((next(csv.reader(header, delimiter=separator), []) for separator in ",;\t|"), key=len)
    names = [cell.strip() for cell in cells if cell.strip()]
    if not names or any(_datatype_of([name]) != "BYTES" for name in names):
        return Signature()
    texts = read_inputs([file], _table(dict.fromkeys(names, "BYTES"))).tensors
    datatypes = {name: _datatype_of([cell.decode() for cell in texts[name][0].numpy()]) for name in names}
    # One column of words gives no sign that its first row is a header.
    return Signature() if list(datatypes.values()) == ["BYTES"] else _table(datatypes)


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


def _table(datatypes: Mapping[str, str]) -> Signature:
    return Signature(
        tuple(TensorSpec(name, datatype, (-1,)) for name, datatype in datatypes.items()), "text/csv", "table"
    )


def _datatype_of(cells: Sequence[str]) -> str:
    filled = [cell for cell in cells if cell.strip()]
    with contextlib.suppress(ValueError):
        if list(map(int, cells)):
            return "INT64"
    with contextlib.suppress(ValueError):
        if list(map(float, filled)):  # an empty cell is NaN
            return "FP32"
    return "BOOL" if {cell.strip().lower() for cell in cells} <= {"true", "false"} else "BYTES"
