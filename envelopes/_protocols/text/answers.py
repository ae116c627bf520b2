"""What the text dialects share: from texts to a model's tensors, and back."""

from __future__ import annotations

import codecs
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envelopes._protocols.model import Model
from envelopes._protocols.streams import EVENT_STREAM, event
from envelopes._protocols.text.fields import Fields
from envelopes._protocols.text.names import takes_just
from envelopes._tensors.datatypes import Array, bytes_array
from envelopes._tensors.errors import RequestError, ResultError, quote
from envelopes._tensors.json_writer import write_json
from envelopes._tensors.limits import check_row_count
from envelopes._tensors.messages import Reply, Request
from envelopes._tensors.tensor import NO_PARAMETERS, Outputs, Tensor, holds_json, trusted_tensor

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextAnswer(ABC):
    """As `Request.reply_options`, it knows how to answer its request. It sees the notes among the outputs."""

    output = ""  # the name of the output that it reads

    def __init__(self, rows: int) -> None:
        self.rows = rows

    @abstractmethod
    def document(self, outputs: Mapping[str, Tensor]) -> Any: ...

    def render(self, outputs: Mapping[str, Tensor]) -> Reply:
        return Reply(write_json(self.document(outputs)))

    def tensor(self, outputs: Mapping[str, Tensor], name: str = "") -> Tensor:
        name = name or self.output
        if name not in outputs:
            raise RequestError(f"this request needs an output named {name!r}; the model gave {quote(list(outputs))}")
        return outputs[name]

    def numbers(self, outputs: Mapping[str, Tensor], name: str = "") -> Array:
        """A row of finite numbers for each row of the request."""
        tensor = self.tensor(outputs, name)
        is_one_row = self.rows == 1 and len(tensor.shape) < 2
        is_matrix = tensor.shape[:1] == (self.rows,) and len(tensor.shape) <= 2
        if tensor.datatype == "BYTES" or not tensor.size or not (is_one_row or is_matrix):
            raise ResultError(f"{tensor} does not hold a row of numbers for each of the {self.rows} texts")
        dtype = np.float32 if tensor.datatype in ("FP16", "BF16", "FP32") else np.float64
        array = np.ascontiguousarray(tensor.numpy(), dtype).reshape(self.rows, -1)
        if not np.isfinite(array).all():
            raise ResultError(f"output {tensor.name!r} holds NaN or infinity")
        return array

    def elements(self, outputs: Mapping[str, Tensor], name: str = "") -> list[bytes]:
        tensor = self.tensor(outputs, name)
        if tensor.datatype != "BYTES" or holds_json(tensor) or tensor.size != self.rows:
            raise ResultError(f"{tensor} does not hold one text for each of the {self.rows} rows of the request")
        return tensor.numpy().ravel().tolist()

    def texts(self, outputs: Mapping[str, Tensor], name: str = "") -> list[str]:
        return [self.decoded(_Utf8Decoder(), element, is_last=True) for element in self.elements(outputs, name)]

    def decoded(self, decoder: codecs.IncrementalDecoder, element: bytes, is_last: bool) -> str:
        try:
            return decoder.decode(element, is_last)
        except UnicodeDecodeError:
            raise ResultError(f"output {self.output!r} is not UTF-8") from None


class StreamableAnswer(TextAnswer):
    """An answer of texts, which is a `StreamWriter` too. A character that two pieces share leaves with the second."""

    media_type = EVENT_STREAM

    def __init__(self, rows: int, is_streamed: bool) -> None:
        super().__init__(rows)
        self.is_streamed = is_streamed
        self._decoders: dict[int, codecs.IncrementalDecoder] = defaultdict(_Utf8Decoder)

    @abstractmethod
    def events(self, row: int, text: str) -> list[Any]: ...

    @abstractmethod
    def last_events(self, notes: Mapping[str, Tensor]) -> list[Any]:
        """Bytes among them are sent as they are."""

    def piece(self, outputs: Outputs[Tensor]) -> bytes:
        texts = [self.decoded(self._decoders[row], one, False) for row, one in enumerate(self.elements(outputs))]
        return _written([one for row, text in enumerate(texts) if text for one in self.events(row, text)])

    def end(self, notes: Mapping[str, Tensor]) -> bytes:
        for decoder in self._decoders.values():
            self.decoded(decoder, b"", is_last=True)
        return _written(self.last_events(notes))


def text_request(
    inputs: Mapping[str, Sequence[bytes]], parameters: Mapping[str, Any], answer: TextAnswer, model: Model
) -> Request:
    """Parameters that are None were not sent."""
    check_fit(list(inputs), answer.output, model)
    check_row_count(answer.rows, model.settings)
    given = {name: value for name, value in parameters.items() if value is not None}
    if given and not model.takes_parameters:
        raise RequestError(f"parameter {quote(next(iter(given)))} is not supported: this model takes no parameters")
    tensors = {}
    for name, elements in inputs.items():
        spec = model.takes.by_name.get(name)
        shape = (len(elements), 1) if spec and spec.shape[1:] == (1,) else (len(elements),)
        tensors[name] = trusted_tensor(
            name, bytes_array(list(elements), shape), "BYTES", is_text=name.startswith("text")
        )
    return Request(tensors, given or NO_PARAMETERS, answer)


def truncation(fields: Fields, model: Model) -> dict[str, Any]:
    """TEI's options, as parameters. Its clients send them by habit, so a model that takes none is spared those."""
    truncate, side = fields.switch("truncate"), fields.take("truncation_direction")
    if side not in (None, "right", "Right", "left", "Left"):
        raise RequestError(f"truncation_direction must be left or right, not {quote(side)}")
    side = side and side.lower()
    if model.takes_parameters:
        return {"truncate": truncate, "truncation_direction": side}
    return {"truncation_direction": None if side == "right" else side}


def check_fit(inputs: Sequence[str], output: str, model: Model) -> None:
    """A tensor handler without a schema gets the benefit of the doubt."""
    takes, gives = model.takes, model.gives
    if (not takes.specs or takes_just(takes, inputs)) and (not gives.specs or output in gives.by_name):
        if not model.takes_rows or (takes.specs and gives.specs and len(inputs) == 1):
            return
    kind = "a tensor handler that" if model.takes_rows and len(inputs) > 1 else "a model whose schema"
    raise RequestError(
        f"this route is for {kind} takes {' and '.join(map(repr, inputs))} and gives {output!r}; "
        f"{quote(model.name)} takes {str(takes) or 'anything'} and gives {str(gives) or 'anything'}"
    )


def encoded(texts: Sequence[str], field: str, model: Model) -> list[bytes]:
    check_row_count(len(texts), model.settings)
    try:
        return [text.encode() for text in texts]
    except UnicodeEncodeError:
        raise RequestError(f"{field} holds half of a surrogate pair") from None


def total(outputs: Mapping[str, Tensor], note: str) -> int | None:
    """The sum of a note over the request's rows; None if the model does not count."""
    return int(outputs[note].numpy().sum()) if note in outputs else None


def _written(events: Sequence[Any]) -> bytes:
    return b"".join(event(one if isinstance(one, bytes) else write_json(one)) for one in events)
