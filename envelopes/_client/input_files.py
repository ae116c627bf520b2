"""Reads the files that `infer` sends and `pack` takes as samples, with the codecs that the server uses."""

from __future__ import annotations

import codecs
import mimetypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from envelopes._protocols import npy, oip, tfserving, v2
from envelopes._protocols.csv_reader import read_csv
from envelopes._protocols.json_tensors import LONE_INPUT, is_record
from envelopes._protocols.model import Model
from envelopes._protocols.sagemaker import read_body, read_document
from envelopes._protocols.v2_tensors import NO_BINARY, UNLIMITED
from envelopes._schema.schema import assemble
from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.errors import RequestError
from envelopes._tensors.json_reader import read_json
from envelopes._tensors.media import JSON_LINES_TYPES, NPY_TYPES, NPZ
from envelopes._tensors.messages import JSON, OCTET_STREAM, Message, Request
from envelopes._tensors.tensor import Tensor

_MEDIA_TYPES = {
    ".npy": NPY_TYPES[0],
    ".npz": NPZ,
    ".json": JSON,
    **dict.fromkeys((".jsonl", ".ndjson"), JSON_LINES_TYPES[0]),
    **dict.fromkeys((".csv", ".tsv"), "text/csv"),
    **dict.fromkeys((".txt", ".md"), "text/plain"),
    # Older Pythons' mimetypes lacks these.
    ".webp": "image/webp",
    ".flac": "audio/flac",
    ".ogg": "audio/ogg",
}
_PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle")
_TEXT_TYPES = (JSON, JSON_LINES_TYPES[0], "text/csv", "text/plain")


class InputFile(NamedTuple):
    label: str  # for messages
    name: str | None  # the input that it is for, if the user said
    media_type: str
    body: bytes  # text is in UTF-8
    csv_header: str | None = None  # "present" or "absent", if the user said


class Inputs(NamedTuple):
    tensors: dict[str, list[Tensor]]  # by name, one for each time that the input was given
    parameters: dict[str, Any]
    outputs: list[v2.WantedOutput]  # those that a v2 request asks for


def name_and_path(argument: str) -> tuple[str | None, Path]:
    """`argument` is FILE or NAME=FILE."""
    name, _, rest = argument.partition("=")
    is_named = bool(name and rest) and not Path(argument).exists()
    return name if is_named else None, Path(rest if is_named else argument).expanduser()


def open_input(argument: str) -> InputFile:
    name, path = name_and_path(argument)
    if not path.exists() or path.is_dir():
        raise RequestError(f"{path} is a folder; give a file in it" if path.exists() else f"there is no file {path}")
    if path.suffix.lower() in _PICKLE_SUFFIXES:
        raise RequestError(f"{path} is a pickle, which is never loaded; save it with numpy.save or numpy.savez")
    if path.suffix.lower() == ".parquet":
        raise RequestError(f"{path} is Parquet, which only `envelopes infer` reads, and only as its one file")
    return from_bytes(str(path), name, path.read_bytes())


def from_bytes(label: str, name: str | None, body: bytes) -> InputFile:
    if not body:
        raise RequestError(f"{label} is empty")
    media_type = media_type_of(label, body)
    if media_type in _TEXT_TYPES:
        is_utf16 = body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            body = body.decode("utf-16" if is_utf16 else "utf-8-sig").encode()
        except UnicodeDecodeError as error:
            raise RequestError(f"{label}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
    return InputFile(label, name, media_type, body)


def is_own_json(file: InputFile, takes: Signature) -> bool:
    """Whether this is a JSON object in a handler's own format, rather than tensors."""
    if takes.follows_pandas:
        return False
    if file.media_type != JSON or file.name or [spec.datatype for spec in takes.specs] not in ([], ["BYTES"]):
        return False
    try:
        document = read_json(file.body)
    except RequestError:
        return False
    if not is_record(document) or oip.is_request(document) or "instances" in document:
        return False
    if takes.specs:
        return not document.keys() & {"inputs", *takes.by_name}
    return not all(type(value) is list for value in document.values())


def read_inputs(files: Sequence[InputFile], takes: Signature) -> Inputs:
    """Arrays keep their own datatypes. Untyped values take those of `takes`."""
    inputs = Inputs({}, {}, [])
    for file in with_names(files, list(takes.by_name)):
        name = file.name
        own_takes = narrowed(takes, name)
        try:
            request = _read(file, own_takes)
        except RequestError as error:
            raise RequestError(f"{file.label}: {error}") from None
        if name and len(request.inputs) > 1:
            raise RequestError(f"{file.label} holds several inputs, so give it without a name")
        for own_name, tensor in request.inputs.items():
            key = name or own_name
            is_one_text = not tensor.shape and takes.by_name.get(key) == TensorSpec(key, "BYTES", (-1,))
            inputs.tensors.setdefault(key, []).append(Tensor(key, tensor, (1,) if is_one_text else None))
        inputs.parameters.update(request.parameters)
        inputs.outputs.extend(getattr(request.reply_options, "wanted", ()))
    return inputs


def with_names(files: Sequence[InputFile], names: Sequence[str]) -> Sequence[InputFile]:
    """One file for each of several inputs goes by the files' names, if those are the inputs', or else by order."""
    if len(files) != len(names) or len(names) < 2 or any(file.name or _has_names(file) for file in files):
        return files
    stems = [Path(file.label).stem for file in files]
    return [file._replace(name=name) for file, name in zip(files, stems if set(stems) == set(names) else names)]


def media_type_of(label: str, body: bytes) -> str:
    if body.startswith(npy.NPY_MAGIC):
        return NPY_TYPES[0]
    suffix = Path(label).suffix.lower()
    if suffix in _MEDIA_TYPES or is_media(label):
        return _type_by_suffix(suffix)
    try:
        text = body.decode("utf-8-sig")
    except UnicodeDecodeError:
        return OCTET_STREAM
    if "\0" in text:
        return OCTET_STREAM
    try:
        return JSON if not suffix and isinstance(read_json(body), (dict, list)) else "text/plain"
    except RequestError:
        return "text/plain"


def is_media(file_name: str) -> bool:
    return _type_by_suffix(Path(file_name).suffix.lower()).startswith(("image/", "audio/", "video/"))


def _type_by_suffix(suffix: str) -> str:
    return _MEDIA_TYPES.get(suffix) or mimetypes.guess_type(f"file{suffix}")[0] or ""


def _has_names(file: InputFile) -> bool:
    return file.media_type == NPZ or (file.media_type == JSON and file.body.lstrip().startswith(b"{"))


def narrowed(takes: Signature, name: str | None) -> Signature:
    """What a file must hold that was given for the input `name`, or with no name."""
    if name is not None and takes.specs and name not in takes.by_name:
        raise RequestError(f"input {name!r} is unknown; the model expects {takes}")
    return takes if name is None else Signature(tuple(spec for spec in takes.specs if spec.name == name))


def _read(file: InputFile, takes: Signature) -> Request:
    model = Model(settings=UNLIMITED, schema=assemble(takes, Signature(), {}))
    message = Message(file.body)
    if file.media_type == "text/plain" and takes.has_columns and len(takes.specs) > 1:  # as from standard input
        file = file._replace(media_type="text/csv")
    if file.media_type != JSON:
        if len(takes.specs) > 1 and file.media_type not in (NPZ, "text/csv", *JSON_LINES_TYPES):
            raise RequestError(
                f"say which input this is, as in {takes.name_at(0, LONE_INPUT)}=FILE; the model expects {takes}"
            )
        if file.media_type == "text/csv":
            return Request(read_csv(file.body.decode(), takes, UNLIMITED, file.csv_header))
        return Request(read_body(message, file.media_type, model))
    document = message.json()
    if oip.is_request(document):
        found = v2.read_request(document, NO_BINARY, UNLIMITED)
        return Request(found.inputs, found.parameters, found)
    if type(document) is dict and document.keys() & {"instances", "inputs"} - takes.by_name.keys():
        return tfserving.from_document(document, message, model)
    return read_document(document, model)[0]
