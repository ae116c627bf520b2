"""TF-Serving's REST predict API, which is KServe v1's too."""

from __future__ import annotations

from typing import Any, NamedTuple

from envelopes._protocols import json_tensors
from envelopes._protocols.call import EXPLAIN
from envelopes._protocols.json_bodies import json_message, lazy_document
from envelopes._protocols.model import Model
from envelopes._schema.enforcement import conforming_inputs
from envelopes._tensors.datatypes import Misfit, python_values
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.json_reader import detached
from envelopes._tensors.json_writer import write_json_with_nan
from envelopes._tensors.limits import check_row_count
from envelopes._tensors.media import acceptable
from envelopes._tensors.messages import JSON, Message, Reply, Request
from envelopes._tensors.results import json_tensor
from envelopes._tensors.tensor import Outputs, Tensor, holds_json
from envelopes._tensors.values import is_list

_ROW_FIELDS = ("data", "body")
_PROTOCOL_KEYS = ("instances", "inputs", "signature_name")


class ReplyOptions(NamedTuple):
    key: str
    instance_count: int | None  # None for the columnar form


def parse(message: Message, model: Model) -> Request:
    return from_document(lazy_document(json_message(message, model)), message, model)


def from_document(document: Any, message: Message, model: Model) -> Request:
    if type(document) is not dict or (document.get("instances") is None) == (document.get("inputs") is None):
        raise RequestError('a predict request is a JSON object with either "instances" or "inputs"')
    signature_name = document.get("signature_name")
    if signature_name not in (None, "", "serving_default") and not model.settings.stock:
        raise RequestError(f'signature {quote(detached(signature_name))} is unknown; the model has "serving_default"')
    acceptable(message.headers.get("accept"), (JSON,))
    parameters = _parameters(document)
    is_explain = message.verb == EXPLAIN
    instances = document.get("instances")
    if instances is None:
        options = ReplyOptions("explanations" if is_explain else "outputs", None)
        return Request(json_tensors.read_columns(document["inputs"], model.takes, model.settings), parameters, options)
    if not is_list(instances) or not len(instances):
        raise RequestError('"instances" must be a list of one or more instances')
    check_row_count(len(instances), model.settings)
    options = ReplyOptions("explanations" if is_explain else "predictions", len(instances))
    if model.takes_rows and not model.takes_bare_values:
        rows = _conforming_rows(instances, model) if model.takes.specs else _rows(instances, model)
        return Request(parameters=parameters, reply_options=options, rows=rows)
    return Request(_tensors(instances, model), parameters, options)


def render(outputs: Outputs[Tensor], request: Request, model: Model) -> Reply:
    key, instance_count = request.reply_options
    if instance_count is None:
        return Reply(write_json_with_nan({key: json_tensors.write_columns(outputs)}))
    listed = outputs if model.takes_rows else json_tensors.with_listed_rows(outputs, model.gives)
    if json_tensors.row_count(listed) == instance_count:
        outputs = Outputs(listed)
    first = next(iter(outputs.values()), None)
    if first is not None and len(outputs) == 1 and holds_json(first) and len(first.shape) == 1:
        if request.rows is not None or first.size == instance_count:
            return Reply(b'{"%b":[%b]}' % (key.encode(), b",".join(first.numpy().tolist())))
    if json_tensors.row_count(outputs) != instance_count:
        raise RequestError(
            f"the outputs, {json_tensors.describe_shapes(outputs)}, do not have one row for each of the "
            f'{instance_count} instances; use the columnar form, with "inputs" in place of "instances"'
        )
    return Reply(write_json_with_nan({key: json_tensors.write_rows(outputs)}))


def _tensors(instances: Any, model: Model) -> dict[str, Tensor]:
    if model.takes.is_document:
        name = model.takes.specs[0].name
        return {name: json_tensor(name, detached(instances), (len(instances),))}
    return json_tensors.read_rows(instances, model.takes, model.settings)


def _conforming_rows(instances: Any, model: Model) -> list[Any]:
    """Instances keep the form that they were sent in, and their numbers take the schema's datatypes."""
    takes, records = model.takes, instances if type(instances) is list else []
    field = next(
        (key for key in _ROW_FIELDS if records and all(type(one) is dict and key in one for one in records)), None
    )
    if field and len(takes.specs) == 1 and field not in takes.by_name and not takes.is_document:
        # TorchServe's handlers look for their one input under such a key, beside others such as `target`.
        values = _conforming_rows([record[field] for record in records], model)
        return [{**row, field: value} for row, value in zip(_rows(instances, model), values)]
    tensors = conforming_inputs(_tensors(instances, model), takes)
    if model.settings.stock or any(tensor.datatype == "BYTES" or not tensor.shape for tensor in tensors.values()):
        return _rows(instances, model)
    columns = [python_values(tensor.numpy()) for tensor in tensors.values()]
    is_named = bool(records) and json_tensors.is_record(records[0])
    return [dict(zip(tensors, row)) for row in zip(*columns)] if is_named else list(columns[0])


def _rows(instances: Any, model: Model) -> list[Any]:
    try:
        rows: list[Any] = detached(instances if model.settings.stock else json_tensors.with_bytes(instances))
    except Misfit as problem:
        raise RequestError(f'a {{"b64": ...}} value in "instances": {problem}') from None
    return rows


def _parameters(document: dict[str, Any]) -> dict[str, Any]:
    beside = {
        key: detached(value) for key, value in document.items() if key not in _PROTOCOL_KEYS and value is not None
    }
    # Vertex AI and Hugging Face clients put theirs in one object.
    return {**beside.pop("parameters"), **beside} if type(beside.get("parameters")) is dict else beside
