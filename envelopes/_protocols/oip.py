"""KServe v2, the Open Inference Protocol."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import orjson

from envelopes._protocols import v2
from envelopes._protocols.json_bodies import json_message
from envelopes._protocols.layouts import MAX_BYTES, MAX_RAW_BYTES, Codec, Spec, Split, Writer, byte_count
from envelopes._protocols.model import Model
from envelopes._protocols.streams import STREAM_TYPES, V2_PIECES
from envelopes._protocols.v2_framing import JSON_LENGTH_HEADER, SAGEMAKER_BINARY, framed, raw_frame, read_frame
from envelopes._protocols.v2_tensors import BinarySection
from envelopes._tensors.datatypes import Array
from envelopes._tensors.json_writer import write_json
from envelopes._tensors.media import acceptable
from envelopes._tensors.messages import JSON, JSON_HEADERS, OCTET_STREAM, Message, Reply, Request
from envelopes._tensors.tensor import Outputs, Tensor

_REPLY_TYPES = (JSON, OCTET_STREAM, SAGEMAKER_BINARY, *STREAM_TYPES)


class ReplyOptions(NamedTuple):
    id: str
    wanted: Sequence[v2.WantedOutput]
    binary_output: bool
    sagemaker_framing: bool
    stream_type: str = ""  # one of STREAM_TYPES, if the caller asked for a stream
    nan_literals: bool = False  # an event cannot be binary, so whoever asked for that gets `Infinity`, not null

    def for_id(self, id: str) -> ReplyOptions:
        return self._replace(id=id)


def parse(message: Message, model: Model) -> Request:
    if message.headers.get(JSON_LENGTH_HEADER) == "0":
        return from_frame(*raw_frame(message.body, model.takes.specs), message, model)
    message = json_message(message, model)
    document, binary = read_frame(message)
    return from_frame(document, binary, message, model)


def is_request(document: Any) -> bool:
    """Whether `document` means to be a v2 request, however faulty. TF-Serving's `inputs` holds no such objects."""
    entries = document.get("inputs") if type(document) is dict else None
    if type(entries) is not list or not entries or type(entries[0]) is not dict:
        return False
    return "datatype" in entries[0] or len(entries[0].keys() & {"name", "shape", "data"}) > 1


def from_frame(document: Any, binary: BinarySection, message: Message, model: Model) -> Request:
    if model.takes.follows_pandas and is_request(document):
        document = {**document, "inputs": list(map(_without_nulls, document["inputs"]))}
    found = v2.read_for(model, document, binary)
    accept = message.headers.get("accept", "*/*")
    best = JSON if accept in ("*/*", JSON) else acceptable(accept, _REPLY_TYPES)[0]
    if best in STREAM_TYPES:
        is_binary = best == V2_PIECES  # an event is text
        wanted = [one._replace(binary=is_binary) for one in found.wanted]
        options = ReplyOptions(found.id or message.id, wanted, is_binary, False, best, found.binary_output)
        return Request(found.inputs, found.parameters, options, found.extra_keys)
    sagemaker_framing = message.media_type == SAGEMAKER_BINARY or SAGEMAKER_BINARY in accept
    options = ReplyOptions(found.id or message.id, found.wanted, found.binary_output, sagemaker_framing)
    return Request(found.inputs, found.parameters, options, found.extra_keys)


def render(outputs: Outputs[Tensor], request: Request, model: Model) -> Reply:
    request_id, wanted, binary_output, sagemaker_framing, _, nan_literals = request.reply_options
    if wanted:
        chosen: Iterable[tuple[Tensor, bool]] = [(v2.wanted_tensor(outputs, one), one.binary) for one in wanted]
    else:
        chosen = zip(outputs.values(), repeat(binary_output))
    head = {"id": request_id, "model_name": model.name, "model_version": model.version}
    body, headers = v2.write_response(
        head,
        chosen,
        outputs.parameters,
        stock=model.settings.stock,
        sagemaker=sagemaker_framing,
        nan_literals=nan_literals,
    )
    return Reply(body, headers)


def _without_nulls(entry: Any) -> Any:
    """v2 has null only among floats, but a table may lack a value in any column."""
    if type(entry) is not dict or type(entry.get("data")) is not list or None not in entry["data"]:
        return entry
    if entry.get("datatype") == "BYTES":
        return {**entry, "data": ["" if one is None else one for one in entry["data"]], "parameters": None}
    return {**entry, "datatype": "FP64", "data": [int(one) if type(one) is bool else one for one in entry["data"]]}


def _split(content: Any, headers: Mapping[str, str]) -> Split | None:
    try:
        if type(content) is dict and JSON_LENGTH_HEADER not in headers:  # TorchServe has parsed it
            start = size = int(headers["content-length"])
            document = {**content, "inputs": [{**entry} for entry in content["inputs"]]} if size < MAX_BYTES else None
        elif JSON_LENGTH_HEADER not in headers:
            start = size = len(content)
            document = orjson.loads(content) if size < MAX_BYTES else None
        elif (length := headers[JSON_LENGTH_HEADER]) == str(start := int(length)) and 0 < start < MAX_BYTES:
            size, content = len(content), memoryview(content)
            document = orjson.loads(content[:start]) if size <= MAX_RAW_BYTES else None
        else:
            return None
        data = []
        for entry in document["inputs"]:  # type: ignore[index]
            if "data" in entry:
                data.append(entry.pop("data"))
            else:
                data.append(content[start : (start := start + entry["parameters"]["binary_data_size"])])
        id = document.pop("id", "")  # type: ignore[union-attr]
        return (orjson.dumps(document), id, data) if start == size and type(id) is str else None
    except (LookupError, TypeError, ValueError, AttributeError):
        return None


def _declared(head: bytes) -> list[Spec] | None:
    """orjson writes NaN as null, and reads an integer past 64 bits as a float, which it writes with an exponent."""
    if b"null" in head or re.search(rb"\de\+?\d", head):
        return None
    entries = orjson.loads(head)["inputs"]
    if not all(type(one.get("shape")) is list and type(one.get("datatype")) is str for one in entries):
        return None
    return [(one.get("name"), one["datatype"], tuple(one["shape"])) for one in entries]


def _writer(options: ReplyOptions, outputs: Sequence[Spec], model: Model) -> Writer | None:
    is_binary = options.wanted[0].binary if options.wanted else options.binary_output
    if not is_binary and any(datatype in ("FP16", "BF16") for _, datatype, _ in outputs):
        return None
    entries = []
    for spec in outputs:
        entry = write_json({"name": spec[0], "shape": spec[2], "datatype": spec[1]})[:-1].replace(b"%", b"%%")
        entries.append(
            entry + (b',"parameters":{"binary_data_size":%d}}' % byte_count(spec) if is_binary else b',"data":%b}')
        )
    names = write_json({"model_name": model.name, "model_version": model.version})[1:-1].replace(b"%", b"%%")
    template = b'{"id":%b,' + names + b',"outputs":[' + b",".join(entries) + b"]}"
    dumps, new, numpy = orjson.dumps, tuple.__new__, orjson.OPT_SERIALIZE_NUMPY

    def write_binary(id: str, arrays: list[Array]) -> Reply:
        return Reply(*framed(template % write_json(id), [array.tobytes() for array in arrays]))

    def write_one(id: str, arrays: list[Array]) -> Reply:
        return new(Reply, (template % (write_json(id), dumps(arrays[0].ravel(), None, numpy)), JSON_HEADERS, 200))

    def write(id: str, arrays: list[Array]) -> Reply:
        return Reply(template % (write_json(id), *[dumps(array.ravel(), None, numpy) for array in arrays]))

    return write_binary if is_binary else write_one if len(outputs) == 1 else write


CODEC = Codec(_split, _declared, _writer)
