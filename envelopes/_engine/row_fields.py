"""The fields of a request's row, as TorchServe's frontend finds them in its query, its form or its body."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.messages import JSON, OCTET_STREAM

if TYPE_CHECKING:  # the gateway reads forms too, and must not import TorchServe
    from envelopes._worker.call import Field

_MOST_FIELDS = 10_000
_AS_SENT = (b"7bit", b"8bit", b"binary")


def fields_of(content_type: str, further: Sequence[tuple[str, bytes]], body: bytearray) -> list[Field]:
    if content_type == JSON and not further:
        return [("body", JSON, body)]
    fields: list[Field] = [(name, "", bytearray(value)) for name, value in further]
    media_type = content_type.partition(";")[0].strip()
    if media_type.lower() == "application/x-www-form-urlencoded":
        return fields + _urlencoded(body)
    if media_type.lower() == "multipart/form-data":
        if boundary := parse_options_header(content_type)[1].get(b"boundary"):
            return fields + _Multipart().read(boundary, body)
    return [*fields, ("body", media_type, body)]


def _urlencoded(body: bytearray) -> list[Field]:
    """Latin-1 maps each byte to itself, so values stay the bytes that were sent."""
    try:
        pairs = parse_qsl(body.decode("latin-1"), True, encoding="latin-1", max_num_fields=_MOST_FIELDS)
    except ValueError:
        raise _too_many_fields() from None
    if b"=" not in body.rpartition(b"&")[2] and not body.endswith(b"&"):
        del pairs[-1:]  # TorchServe drops it, which is how a body that is no form gives an empty row
    return [(name.encode("latin-1").decode(errors="replace"), "", bytearray(text, "latin-1")) for name, text in pairs]


class _Multipart:
    """The `on_` methods are python-multipart's callbacks."""

    def __init__(self) -> None:
        self._fields: list[Field] = []
        self._headers: dict[bytes, bytes] = {}
        self._name = self._value = b""
        self._is_whole = False

    def read(self, boundary: bytes, body: bytearray) -> list[Field]:
        callbacks = {name: getattr(self, name) for name in dir(self) if name.startswith("on_")}
        try:
            MultipartParser(boundary, callbacks).write(bytes(body))  # type: ignore[arg-type]
        except FormParserError as error:
            raise RequestError(f"the multipart form is damaged: {error}") from None
        if not self._is_whole:
            raise RequestError("the multipart form ends before its closing boundary")
        return self._fields

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._name += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def on_header_end(self) -> None:
        self._headers[self._name.lower()] = self._value.strip()
        self._name = self._value = b""

    def on_headers_finished(self) -> None:
        headers, self._headers = self._headers, {}
        options = parse_options_header(headers.get(b"content-disposition"))[1]
        if b"name" not in options:
            raise RequestError("a part of the multipart form has no name")
        if (encoding := headers.get(b"content-transfer-encoding", b"binary").lower()) not in _AS_SENT:
            raise RequestError(f"a part of the form has the Content-Transfer-Encoding {quote(encoding)}; send it raw")
        if len(self._fields) == _MOST_FIELDS:
            raise _too_many_fields()
        declared = headers.get(b"content-type", b"").partition(b";")[0].strip().decode("latin-1")
        is_file = b"filename" in options or b"filename*" in options  # only a file keeps its type
        content_type = (declared or OCTET_STREAM) if is_file else ""
        self._fields.append((options[b"name"].decode(errors="replace"), content_type, bytearray()))

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        value = self._fields[-1][2]
        assert isinstance(value, bytearray)
        value += memoryview(data)[start:end]

    def on_end(self) -> None:
        self._is_whole = True


def _too_many_fields() -> RequestError:
    return RequestError(f"the form has more than {_MOST_FIELDS:,} fields; if it is no form, send its true Content-Type")
