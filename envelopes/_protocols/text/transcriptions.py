"""OpenAI's transcriptions, whose request is a form."""

from __future__ import annotations

import html
import json
from collections.abc import Mapping
from typing import Any

from envelopes._protocols.forms import Form, field_text, typed
from envelopes._protocols.model import Model
from envelopes._protocols.notes import TIMESTAMPS, TRANSCRIPT
from envelopes._protocols.text.answers import StreamableAnswer, text_request
from envelopes._protocols.text.fields import Fields
from envelopes._tensors.errors import RequestError, ResultError, quote
from envelopes._tensors.messages import Message, Reply, Request
from envelopes._tensors.tensor import Tensor

_NOT_TEXT = ("temperature", "stream")
_GRANULARITIES = ("timestamp_granularities[]", "timestamp_granularities")
_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


def parse(message: Message, model: Model) -> Request:
    raise RequestError("send a multipart form, with the recording in the field named file")


def parse_form(form: Form, model: Model) -> Request:
    if "file" not in form:
        raise RequestError("file is missing; send the recording in the form's field of that name")
    single = {name: parts for name, parts in form.items() if name not in _GRANULARITIES}
    for name, parts in single.items():
        if len(parts) > 1:
            raise RequestError(f"the form has {len(parts)} fields named {quote(name)}; this route takes one at most")
    texts = {name: field_text(name, part) for name, (part,) in single.items() if name != "file"}
    fields = Fields({name: typed(text) if name in _NOT_TEXT and text else text or None for name, text in texts.items()})
    format = fields.choice("response_format", "json", "text", "verbose_json", "srt", "vtt")
    granularities = {field_text(name, part) for name in _GRANULARITIES for part in form.get(name, ())} - {""}
    if unknown := granularities - {"segment", "word"}:
        raise RequestError(f"timestamp_granularities must be 'segment' or 'word', not {quote(min(unknown))}")
    if "word" in granularities and format != "verbose_json":  # "segment" is OpenAI's default, which clients spell out
        raise RequestError("timestamp_granularities 'word' needs the response_format verbose_json")
    is_timed, is_streamed = format not in ("json", "text"), bool(fields.switch("stream"))
    if is_timed and is_streamed:
        raise RequestError(f"a stream has no timestamps, so it cannot have the response_format {format}")
    parameters = {name: fields.string(name) for name in ("language", "prompt")}
    parameters["temperature"] = fields.number("temperature", 0, 1) or None
    if is_timed and model.takes_parameters:
        parameters[TIMESTAMPS] = "word" if "word" in granularities else "segment"
    fields.refuse_the_rest(harmless=("model", "user"), idle={"chunking_strategy": ("auto",)})
    answer = _Transcript(format, granularities, is_streamed)
    return text_request({"audio": [bytes(form["file"][0].body)]}, parameters, answer, model)


class _Transcript(StreamableAnswer):
    output = "text"

    def __init__(self, format: str, granularities: set[str], is_streamed: bool) -> None:
        super().__init__(1, is_streamed)
        self._format, self._granularities = format, granularities
        self._sent: list[str] = []

    def document(self, outputs: Mapping[str, Tensor]) -> Any:
        text = {"text": self.texts(outputs)[0]}
        if self._format == "json":
            return text
        return {"task": "transcribe", **self._details(outputs, self._granularities), **text}

    def render(self, outputs: Mapping[str, Tensor]) -> Reply:
        if self._format not in _MEDIA_TYPES:
            return super().render(outputs)
        if self._format == "text":
            text = self.texts(outputs)[0]
        else:
            text = _subtitles(self._details(outputs, {"segment"})["segments"], is_vtt=self._format == "vtt")
        return Reply(text.encode(), {"content-type": f"{_MEDIA_TYPES[self._format]}; charset=utf-8"})

    def events(self, row: int, text: str) -> list[Any]:
        self._sent.append(text)
        return [{"type": "transcript.text.delta", "delta": text}]

    def last_events(self, notes: Mapping[str, Tensor]) -> list[Any]:
        return [{"type": "transcript.text.done", "text": "".join(self._sent)}]

    def _details(self, outputs: Mapping[str, Tensor], granularities: set[str]) -> dict[str, Any]:
        try:
            details = dict(json.loads(self.texts(outputs, TRANSCRIPT)[0])) if TRANSCRIPT in outputs else {}
        except (TypeError, ValueError):
            raise ResultError(f"{TRANSCRIPT} is not the text of a JSON object") from None
        if missing := [one for one in granularities if f"{one}s" not in details]:
            raise RequestError(f"this model gives no {min(missing)} timestamps; ask for the response_format json")
        return details


def _subtitles(segments: list[dict[str, Any]], is_vtt: bool) -> str:
    """A cue's text is one line, since a blank line would end it, and an arrow would begin the next."""

    def time(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{'.' if is_vtt else ','}{thousandths:03}"

    cues = []
    for segment in segments:
        if text := " ".join(segment["text"].split()):
            text = html.escape(text, quote=False) if is_vtt else text.replace("-->", "->")
            cues.append(f"{time(segment['start'])} --> {time(segment['end'])}\n{text}\n\n")
    return "".join(["WEBVTT\n\n", *cues] if is_vtt else [f"{n}\n{cue}" for n, cue in enumerate(cues, 1)])
