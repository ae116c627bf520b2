"""A multipart form whose fields are named after a tensor handler's inputs."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from envelopes._protocols import json_tensors, sagemaker
from envelopes._protocols.json_bodies import is_json_type
from envelopes._protocols.model import Model
from envelopes._protocols.npy import NPY_MAGIC, read_npy
from envelopes._protocols.sagemaker import is_readable
from envelopes._schema.enforcement import check_input_names
from envelopes._schema.signature import Signature
from envelopes._tensors.datatypes import bytes_array
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.limits import check_input_count, check_row_count
from envelopes._tensors.messages import JSON, Message, Request
from envelopes._tensors.tensor import Tensor, trusted_tensor

# The parts of each field, in the order sent. Each has its own content type, which is empty unless it is a file.
Form = Mapping[str, Sequence[Message]]

_BODY_FIELDS = ("data", "body")  # where TorchServe's documentation puts the request


def holds_a_body(form: Form, model: Model) -> bool:
    """Whether the form only wraps one body, to be read as if it had been sent bare."""
    if len(form) != 1:
        return False
    ((name, parts),) = form.items()
    media_type = parts[0].media_type
    has_a_reader = not media_type or is_json_type(media_type) or is_readable(media_type, model)
    return name in _BODY_FIELDS and len(parts) == 1 and (has_a_reader or name not in model.takes.by_name)


def parse(form: Form, message: Message, model: Model) -> Request:
    """With a schema, a field that is neither an input nor a file is a parameter. Without one, all are inputs."""
    takes, limits = model.takes, model.settings
    check_input_count(len(form), limits)
    inputs, parameters = {}, {}
    for name, parts in form.items():
        if name in _BODY_FIELDS and name not in takes.by_name and len(takes.specs) == 1:
            name = takes.specs[0].name if takes.specs[0].name not in form else name
        if not takes.specs or name in takes.by_name:
            check_row_count(len(parts), limits)
            inputs[name] = _tensor(name, parts, model)
        elif len(parts) > 1 or parts[0].media_type not in ("", "text/plain"):
            check_input_names([name], takes)
        else:
            parameters[name] = typed(field_text(name, parts[0]))
    if takes.specs:
        check_input_names(inputs, takes)
    if not inputs:
        raise RequestError("the form has no fields")
    if parameters and not model.takes_parameters:
        check_input_names(parameters, takes)
    return Request(inputs, parameters, sagemaker.reply_options(message, JSON, False, model))


def field_text(name: str, part: Message) -> str:
    try:
        return part.body.decode()
    except UnicodeDecodeError:
        raise RequestError(f"the form's field {quote(name)} is neither an input nor UTF-8 text") from None


def typed(text: str) -> Any:
    """A number or a boolean if JSON would write it so. Anything else, such as `007`, stays text."""
    try:
        value = json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text
    return value if type(value) in (bool, int, float) else text


def _tensor(name: str, parts: Sequence[Message], model: Model) -> Tensor:
    spec = model.takes.by_name.get(name)
    if spec is None or spec.datatype == "BYTES":
        shape = (len(parts), 1) if spec and spec.shape[1:] == (1,) else (len(parts),)
        return trusted_tensor(name, bytes_array([bytes(part.body) for part in parts], shape), "BYTES")
    if len(parts) == 1 and parts[0].body.startswith(NPY_MAGIC):
        return read_npy(name, parts[0].body, model.settings)
    try:
        values = [part.json() for part in parts]
    except RequestError as error:
        raise RequestError(f"input {spec} takes JSON or one npy file, and {error}") from None
    is_whole = len(values) == 1 and (type(values[0]) is list or not spec.shape)
    return json_tensors.read_columns({name: values[0] if is_whole else values}, Signature((spec,)), model.settings)[
        name
    ]
