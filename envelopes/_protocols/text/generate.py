"""v2's generate extension, as Triton and KServe answer it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from envelopes._protocols.model import Model
from envelopes._protocols.text.answers import StreamableAnswer, encoded, text_request
from envelopes._protocols.text.fields import Fields
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.messages import Message, Request
from envelopes._tensors.tensor import Tensor


def parse(message: Message, model: Model, is_streamed: bool) -> Request:
    """A parameter may stand in `parameters` or beside it."""
    fields = Fields.of(message, model)
    text, own_id = fields.string("text_input", required=True), fields.string("id")
    nested = fields.take("parameters")
    parameters = {} if nested is None else Fields(nested, "parameters.").take_all()
    for name, value in fields.take_all().items():
        if parameters.setdefault(name, value) != value:
            raise RequestError(f"parameter {quote(name)} is given twice, with different values")
    # Triton's LLM backends want to be told what the route has said already.
    if parameters.pop("stream", False) not in (False, is_streamed):
        raise RequestError("parameter 'stream' is not supported on this route; for a stream, call generate_stream")
    head = {"model_name": model.name, "model_version": model.version}
    answer = _Generated({"id": own_id, **head} if own_id else head, is_streamed)
    return text_request({"text": encoded([text], "text_input", model)}, parameters, answer, model)


class _Generated(StreamableAnswer):
    output = "generated_text"

    def __init__(self, head: dict[str, str], is_streamed: bool) -> None:
        super().__init__(1, is_streamed)
        self._head = head
        self._has_spoken = False

    def document(self, outputs: Mapping[str, Tensor]) -> Any:
        return {**self._head, "text_output": self.texts(outputs)[0]}

    def events(self, row: int, text: str) -> list[Any]:
        self._has_spoken = True
        return [{**self._head, "text_output": text}]

    def last_events(self, notes: Mapping[str, Tensor]) -> list[Any]:
        return [] if self._has_spoken else self.events(0, "")
