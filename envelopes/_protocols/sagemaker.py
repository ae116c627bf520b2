"""SageMaker's convention: the body's format is its Content-Type, and the reply's is chosen by Accept."""

from __future__ import annotations

import codecs
import io
import json
import os
import re
from itertools import islice
from typing import Any, Callable, NamedTuple

from envelopes._protocols import json_tensors, npy, oip
from envelopes._protocols.csv_format import write_csv
from envelopes._protocols.csv_reader import read_csv
from envelopes._protocols.json_bodies import is_json_type, lazy_document, looks_like_json
from envelopes._protocols.json_tensors import lone_input_name
from envelopes._protocols.model import Model
from envelopes._protocols.v2_framing import JSON_LENGTH_HEADER, SAGEMAKER_BINARY
from envelopes._protocols.v2_tensors import NO_BINARY
from envelopes._schema.sample_values import read_sample
from envelopes._schema.translator import Translator
from envelopes._tensors.errors import LimitError, NotAcceptable, RequestError, ResultError, UnsupportedMedia, quote
from envelopes._tensors.json_reader import NumberBlock, detached, read_json
from envelopes._tensors.json_writer import write_json
from envelopes._tensors.limits import check_row_count
from envelopes._tensors.media import JSON_LINES_TYPES, NPY_TYPES, NPZ, acceptable, media_parameter
from envelopes._tensors.messages import JSON, OCTET_STREAM, Message, Reply, Request
from envelopes._tensors.results import json_tensor
from envelopes._tensors.tensor import Outputs, Tensor, holds_json, with_array

TABLE_TYPES = (*NPY_TYPES, NPZ, "text/csv", *JSON_LINES_TYPES)

_REPLY_TYPES = (JSON, *TABLE_TYPES, "text/plain", OCTET_STREAM)
_TEXT_TYPES = ("text/csv", "text/plain", *JSON_LINES_TYPES)
_ACCEPT_OF_PANDAS_DESERIALIZER = "text/csv, application/json"
_RAW_TYPES = (OCTET_STREAM, "binary/octet-stream", "application/x-image", "file-path/raw-bytes")
_RAW_FAMILIES = ("image/", "audio/", "video/")
_MEDIA_TYPE = re.compile(r"(?:image|audio|video)/[\w.+-]+|application/x-image", re.ASCII)
# Python's other codecs include transforms, such as punycode, whose time grows faster than their input.
_CHARSET_FAMILIES = ("utf-", "iso8859", "iso2022", "cp", "ascii", "mac-", "koi8", "gb", "big5", "euc_", "shift_jis")


class ReplyOptions(NamedTuple):
    media_types: list[str]  # best first; the first that can hold the outputs is used
    is_one_item: bool  # the body was one text, image or document, rather than a batch
    id: str
    accept: str


def parse(message: Message, model: Model) -> Request:
    media_type = message.media_type or sniffed_type(message, model)
    if media_type == SAGEMAKER_BINARY or JSON_LENGTH_HEADER in message.headers:
        return oip.parse(message, model)
    if is_json_type(media_type) and not (model.takes.translator and media_type == model.takes.media_type):
        document = lazy_document(message)
        if oip.is_request(document):  # as Triton on SageMaker takes it
            return oip.from_frame(document, NO_BINARY, message, model)
        return from_document(document, message, model)
    options = reply_options(message, media_type, is_whole_body(media_type, model), model)
    return Request(read_body(message, media_type, model), reply_options=options)


def from_document(document: Any, message: Message, model: Model) -> Request:
    request, is_one_item = read_document(document, model)
    return request._replace(reply_options=reply_options(message, JSON, is_one_item, model))


def render(outputs: Outputs[Tensor], request: Request, model: Model) -> Reply:
    options = request.reply_options
    refusals = []
    for media_type in options.media_types:
        if media_type == SAGEMAKER_BINARY:
            return oip.render(outputs, Request(reply_options=oip.ReplyOptions(options.id, (), True, True)), model)
        try:
            return _write(outputs, media_type, options, model)
        except NotAcceptable as refusal:
            refusals.append(f"{media_type}: {refusal}")
    raise NotAcceptable(f"no type in Accept can hold the outputs ({'; '.join(refusals)})")


def reply_options(message: Message, request_type: str, is_one_item: bool, model: Model) -> ReplyOptions:
    own_type = [model.gives.media_type] if model.gives.media_type else []
    mirrored = [request_type] if request_type in _REPLY_TYPES else media_types_in(request_type)
    accept = message.headers.get("accept", "")
    offers = dict.fromkeys([*own_type, *mirrored, *_REPLY_TYPES, SAGEMAKER_BINARY, *media_types_in(accept)])
    return ReplyOptions(acceptable(accept, list(offers)), is_one_item, message.id, accept)


def is_readable(media_type: str, model: Model) -> bool:
    return media_type in TABLE_TYPES or media_type == model.takes.media_type or is_whole_body(media_type, model)


def media_types_in(text: str) -> list[str]:
    """The types of images, sounds and videos that a header names."""
    return _MEDIA_TYPE.findall(text.lower())[:16]


def is_whole_body(media_type: str, model: Model) -> bool:
    """Whether such a body is one BYTES element."""
    if model.takes.translator and media_type == model.takes.media_type:
        return model.takes.is_document
    return media_type == "text/plain" or media_type in _RAW_TYPES or media_type.startswith(_RAW_FAMILIES)


def sniffed_type(message: Message, model: Model) -> str:
    """The type of a body that came without one."""
    if message.body.startswith(npy.NPY_MAGIC):
        return NPY_TYPES[0]
    return JSON if looks_like_json(message) else model.takes.media_type or OCTET_STREAM


def read_body(message: Message, media_type: str, model: Model) -> dict[str, Tensor]:
    takes, limits = model.takes, model.settings
    if takes.translator and media_type == takes.media_type:
        return _translated(takes.translator, bytes(message.body), model)
    if media_type in NPY_TYPES:
        name = lone_input_name(takes)
        return {name: npy.read_npy(name, message.body, limits)}
    if media_type == NPZ:
        tensors = npy.read_npz(message.body, limits)
        if list(tensors) != ["arr_0"]:  # numpy's name for an array that was given none
            return tensors
        name = lone_input_name(takes)
        return {name: Tensor(name, tensors["arr_0"])}
    if media_type == "text/csv":
        return read_csv(_text(message), takes, limits, _header_parameter(message.headers.get("content-type", "")))
    if media_type in JSON_LINES_TYPES:
        return _read_lines(message, model)
    if not is_whole_body(media_type, model):
        known = ", ".join([JSON, *TABLE_TYPES, "text/plain", OCTET_STREAM, "image/*"])
        raise UnsupportedMedia(f"Content-Type {quote(media_type)} is not supported; send one of {known}")
    name = lone_input_name(takes)
    if takes.datatype_of(name) not in (None, "BYTES"):
        raise UnsupportedMedia(
            f"Content-Type {quote(media_type)} gives one BYTES element, but the model expects {takes}"
        )
    return {name: Tensor(name, _text(message) if media_type == "text/plain" else bytes(message.body))}


def read_document(document: Any, model: Model) -> tuple[Request, bool]:
    """The request, and whether it is one item. JSON that is no tensor reaches the handler whole."""
    takes = model.takes
    if key := json_tensors.mlflow_key(document, takes):
        return json_tensors.read_mlflow(document, key, takes, model.settings), False
    is_object = json_tensors.is_record(document)
    if not takes.is_document and not (model.takes_rows and is_object and not takes.specs):
        try:
            if type(document) is str:
                return Request(json_tensors.read_columns([document], takes, model.settings)), True
            read = json_tensors.read_rows if _has_rows(document) else json_tensors.read_columns
            return Request(read(document, takes, model.settings)), False
        except RequestError as refusal:
            if takes.specs or takes.follows_pandas or isinstance(refusal, LimitError) or not _nests_objects(document):
                raise
    if model.takes_rows:
        return Request(rows=[{"body": detached(document)}]), True
    name = lone_input_name(takes)
    return Request({name: json_tensor(name, [detached(document)], (1,), nan_literals=True)}), True


def _has_rows(document: Any) -> bool:
    """A list of bare numbers may be one sample, so `max_rows` does not bound it."""
    if type(document) is NumberBlock:
        return len(document.shape) > 1
    return type(document) is list and bool(document) and type(document[0]) not in (int, float)


def _nests_objects(document: Any) -> bool:
    """Whether objects lie deeper than a list of records has them, which no tensor can be meant by."""
    for record in document if type(document) is list else [document]:
        for value in record.values() if type(record) is dict else ():
            if any(map(json_tensors.is_record, value if type(value) is list else [value])):
                return True
    return False


def _read_lines(message: Message, model: Model) -> dict[str, Tensor]:
    lines = enumerate(io.TextIOWrapper(io.BytesIO(_text(message).encode()), "utf-8"), 1)
    filled = list(islice(((number, line) for number, line in lines if line.strip()), model.settings.max_rows + 1))
    check_row_count(len(filled), model.settings)
    if not filled:
        raise RequestError("the body has no lines of JSON")
    rows = []
    for number, line in filled:
        try:
            # A lazy row keeps a parser to itself, which is worth it only for a long one.
            rows.append(read_json(line.rstrip("\n").encode(), lazy=len(line) > 1 << 16))
        except RequestError as error:
            raise RequestError(f"line {number}: {error}") from None
    if model.takes.is_document:
        name = lone_input_name(model.takes)
        return {name: json_tensor(name, detached(rows), (len(rows),), nan_literals=True)}
    return json_tensors.read_rows(rows, model.takes, model.settings)


def _text(message: Message) -> str:
    charset = media_parameter(message.headers.get("content-type", ""), "charset") or "utf-8"
    try:
        codec = codecs.lookup(charset).name
    except (LookupError, ValueError):
        codec = ""
    if not codec.startswith(_CHARSET_FAMILIES) or codec == "utf-7":
        raise UnsupportedMedia(f"the charset {quote(charset)} in Content-Type is not supported; send UTF-8")
    try:
        return message.body.decode(codec).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise RequestError(
            f"byte {error.start} of the body is not {codec}; save it as UTF-8, or name its charset in Content-Type"
        ) from None


def _translated(translator: Translator, body: bytes, model: Model) -> dict[str, Tensor]:
    try:
        value = translator.decode(body)
    except (RequestError, MemoryError):
        raise
    except Exception as error:
        raise RequestError(f"the body is not valid {model.takes.media_type} ({type(error).__name__})") from error
    try:
        return read_sample(value, model.takes.name_at(0, json_tensors.LONE_INPUT)).tensors
    except (TypeError, ValueError, ResultError) as error:
        raise RequestError(f"the body does not give {model.takes}: {error}") from None


def _write(outputs: Outputs[Tensor], media_type: str, options: ReplyOptions, model: Model) -> Reply:
    translator = model.gives.translator
    if translator and media_type == model.gives.media_type:
        return Reply(bytes(translator.encode(_as_sample(outputs, model))), {"content-type": translator.content_type})
    if options.is_one_item and len(outputs) == 1:
        tensor = _lone(outputs)
        if tensor.shape == (1,) and holds_json(tensor):  # one document in, one document out
            outputs = Outputs({tensor.name: with_array(tensor, tensor.numpy().reshape(()))})
    accept = options.accept.lower()
    if media_type == "text/csv":
        said = next((_header_parameter(one) for one in accept.split(",") if "text/csv" in one), None)
        # A batch transform joins the replies to a file's parts, and matches their lines with its records.
        is_usual = model.gives.has_columns and os.environ.get("SAGEMAKER_BATCH") != "true"
        body = write_csv(outputs, said == "present" if said else is_usual)
    else:
        body = _WRITERS[media_type](outputs, model) if media_type in _WRITERS else _media(outputs, media_type, model)
    # The SDK's deserializers compare Content-Type whole with what they asked for. Theirs is ASCII, or is read as UTF-8.
    is_bare = (accept == media_type and body.isascii()) or accept == _ACCEPT_OF_PANDAS_DESERIALIZER
    charset = "; charset=utf-8" if media_type in _TEXT_TYPES and not is_bare else ""
    return Reply(body, {"content-type": media_type + charset})


def _header_parameter(media_type: str) -> str | None:
    return (media_parameter(media_type, "header") or "").lower() or None


def _lone(outputs: Outputs[Tensor]) -> Tensor:
    if len(outputs) != 1:
        raise NotAcceptable(f"it holds one output, and these are {json_tensors.describe_shapes(outputs)}")
    return next(iter(outputs.values()))


def _json(outputs: Outputs[Tensor], model: Model) -> bytes:
    return write_json(json_tensors.write_columns(outputs))


def _json_lines(outputs: Outputs[Tensor], model: Model) -> bytes:
    listed = outputs if model.takes_rows else json_tensors.with_listed_rows(outputs, model.gives)
    if json_tensors.row_count(listed) is not None:
        rows = json_tensors.write_rows(listed)
    elif json_tensors.row_count(outputs) is not None:
        rows = json_tensors.write_rows(outputs)
    else:
        value = json_tensors.write_columns(outputs)
        rows = value if type(value) is list else [value]
    return b"".join([write_json(row) + b"\n" for row in rows])


def write_element(outputs: Outputs[Tensor]) -> bytes:
    tensor = _lone(outputs)
    if tensor.datatype != "BYTES" or tensor.size != 1 or holds_json(tensor):
        raise NotAcceptable(f"it holds one BYTES element, and the output is {tensor.datatype} {list(tensor.shape)}")
    return bytes(tensor.numpy().flat[0])


def _media(outputs: Outputs[Tensor], media_type: str, model: Model) -> bytes:
    """An image, a sound or a video. A label that a model gives for one must not go out under its type."""
    body = write_element(outputs)
    is_text = b"\0" not in body and body.decode(errors="ignore").encode() == body
    if is_text and media_type != model.gives.media_type and not media_type.endswith("+xml"):
        raise NotAcceptable("the output is text")
    return body


def _plain_text(outputs: Outputs[Tensor], model: Model) -> bytes:
    body = write_element(outputs)
    try:
        body.decode()
    except UnicodeDecodeError:
        raise NotAcceptable("the output is not UTF-8 text") from None
    return body


def _as_sample(outputs: Outputs[Tensor], model: Model) -> Any:
    """The outputs as the kind of value that the output sample was, which is what its translator takes."""
    kind = model.gives.sample_kind
    if kind == "dict":
        return {name: tensor.numpy() for name, tensor in outputs.items()}
    if kind == "table":
        import pandas

        return pandas.DataFrame({name: json_tensors.nested(tensor) for name, tensor in outputs.items()})
    if kind in ("json", "document"):
        value = json.loads(_json(outputs, model))
        is_listed_document = model.gives.is_document and _lone(outputs).shape == (1,)
        return value[0] if is_listed_document else value
    if kind in ("text", "bytes"):
        return _plain_text(outputs, model).decode() if kind == "text" else write_element(outputs)
    return _lone(outputs).torch() if kind == "torch" else _lone(outputs).numpy()


_WRITERS: dict[str, Callable[[Outputs[Tensor], Model], bytes]] = {
    JSON: _json,
    **dict.fromkeys(NPY_TYPES, lambda outputs, model: npy.write_npy(_lone(outputs))),
    NPZ: lambda outputs, model: npy.write_npz(outputs),
    **dict.fromkeys(JSON_LINES_TYPES, _json_lines),
    "text/plain": _plain_text,
    OCTET_STREAM: lambda outputs, model: write_element(outputs),
}
