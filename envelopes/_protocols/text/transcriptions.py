"""OpenAI's transcriptions, whose request is a form."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from envelopes._protocols.forms import Form, field_text, typed
from envelopes._protocols.model import Model
from envelopes._protocols.text.answers import StreamableAnswer, text_request
from envelopes._protocols.text.fields import Fields
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.messages import Message, Reply, Request
from envelopes._tensors.tensor import Tensor

_NOT_TEXT = ("temperature", "stream")


def parse(message: Message, model: Model) -> Request:
    raise RequestError("send a multipart form, with the recording in the field named file")


def parse_form(form: Form, model: Model) -> Request:
    if "file" not in form:
        raise RequestError("file is missing; send the recording in the form's field of that name")
    for name, parts in form.items():
        if len(parts) > 1:
            raise RequestError(
                f"the form has {len(parts)} fields named {quote(name)}, and this route takes one at most"
            )
    texts = {name: field_text(name, part) for name, (part,) in form.items() if name != "file"}
    fields = Fields({name: typed(text) if name in _NOT_TEXT else text or None for name, text in texts.items()})
    is_bare = fields.choice("response_format", "json", "text") == "text"
    answer = _Transcript(is_bare, bool(fields.switch("stream")))
    parameters = {name: fields.string(name) for name in ("language", "prompt")}
    parameters["temperature"] = fields.number("temperature", 0, 1) or None
    fields.refuse_the_rest(harmless=("model",))
    return text_request({"audio": [bytes(form["file"][0].body)]}, parameters, answer, model)


class _Transcript(StreamableAnswer):
    output = "text"

    def __init__(self, is_bare: bool, is_streamed: bool) -> None:
        super().__init__(1, is_streamed)
        self._is_bare = is_bare
        self._sent: list[str] = []

    def document(self, outputs: Mapping[str, Tensor]) -> Any:
        return {"text": self.texts(outputs)[0]}

    def render(self, outputs: Mapping[str, Tensor]) -> Reply:
        if self._is_bare:
            return Reply(self.texts(outputs)[0].encode(), {"content-type": "text/plain; charset=utf-8"})
        return super().render(outputs)

    def events(self, row: int, text: str) -> list[Any]:
        self._sent.append(text)
        return [{"type": "transcript.text.delta", "delta": text}]

    def last_events(self, notes: Mapping[str, Tensor]) -> list[Any]:
        return [{"type": "transcript.text.done", "text": "".join(self._sent)}]
