"""Reads a body of any SageMaker media type into input tensors."""

from __future__ import annotations

import codecs
import io
import re
from itertools import islice
from typing import Any

from envelopes._protocols import json_tensors, npy
from envelopes._protocols.csv_reader import read_csv
from envelopes._protocols.json_tensors import lone_input_name
from envelopes._protocols.model import Model
from envelopes._schema.sample_values import read_sample
from envelopes._schema.translator import Translator
from envelopes._tensors.errors import LimitError, RequestError, ResultError, UnsupportedMedia, quote
from envelopes._tensors.json_reader import NumberBlock, detached, read_json
from envelopes._tensors.limits import check_row_count
from envelopes._tensors.media import JSON_LINES_TYPES, NPY_TYPES, NPZ, media_parameter
from envelopes._tensors.messages import JSON, OCTET_STREAM, Message, Request
from envelopes._tensors.results import json_tensor
from envelopes._tensors.tensor import Tensor

TABLE_TYPES = (*NPY_TYPES, NPZ, "text/csv", *JSON_LINES_TYPES)

_RAW_TYPES = (OCTET_STREAM, "binary/octet-stream", "application/x-image", "file-path/raw-bytes")
_RAW_FAMILIES = ("image/", "audio/", "video/")
_MEDIA_TYPE = re.compile(r"(?:image|audio|video)/[\w.+-]+|application/x-image", re.ASCII)
# Python's other codecs include transforms, such as punycode, whose time grows faster than their input.
_CHARSET_FAMILIES = ("utf-", "iso8859", "iso2022", "cp", "ascii", "mac-", "koi8", "gb", "big5", "euc_", "shift_jis")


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


def looks_like_json(message: Message) -> bool:
    return bytes(message.body[:256]).lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n")[:1] in (b"{", b"[")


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
        return read_csv(_text(message), takes, limits)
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
    is_object = json_tensors.is_record(document)
    if not takes.is_document and not (model.takes_rows and is_object and not takes.specs):
        try:
            if type(document) is str:
                return Request(json_tensors.read_columns([document], takes, model.settings)), True
            read = json_tensors.read_rows if _has_rows(document) else json_tensors.read_columns
            return Request(read(document, takes, model.settings)), False
        except RequestError as refusal:
            if takes.specs or isinstance(refusal, LimitError) or not _nests_objects(document):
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
