"""OpenAI's completions and chat completions, and v2's generate extension as Triton and KServe answer it."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from envelopes._protocols.model import Model
from envelopes._protocols.notes import COMPLETION_TOKENS, FINISH_REASON, PROMPT_TOKENS
from envelopes._protocols.text.answers import StreamableAnswer, check_fit, encoded, text_request, total
from envelopes._protocols.text.fields import Fields
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.limits import check_row_count
from envelopes._tensors.messages import Message, Request
from envelopes._tensors.tensor import Tensor

_HARMLESS = (
    *("user", "metadata", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
_IDLE: dict[str, tuple[Any, ...]] = {
    **{"n": (1,), "best_of": (1,), "echo": (False,), "suffix": ("",), "store": (False,)},
    **{"logprobs": (False,), "top_logprobs": (0,), "logit_bias": ({},)},
    **{"tools": ([],), "tool_choice": ("none", "auto"), "functions": ([],), "function_call": ("none", "auto")},
    **{"response_format": ({"type": "text"},), "modalities": (["text"],), "verbosity": ("medium",)},
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def parse_completion(message: Message, model: Model) -> Request:
    fields = Fields.of(message, model)
    prompts = fields.strings("prompt", required=True)
    answer, parameters = _Completion(len(prompts), fields, message.id, model), _parameters(fields)
    return text_request({"text": encoded(prompts, "prompt", model)}, parameters, answer, model)


def parse_chat(message: Message, model: Model) -> Request:
    fields = Fields.of(message, model)
    sent = fields.required("messages")
    if type(sent) is not list or not sent:
        raise RequestError(f"messages must be a list of one or more messages, not {quote(sent)}")
    check_row_count(len(sent), model.settings)
    answer, parameters = _Chat(1, fields, message.id, model), _parameters(fields)
    messages = [_message(one, f"messages[{index}].") for index, one in enumerate(sent)]
    check_fit(["text"], answer.output, model)
    if model.chat_prompt is None:
        raise RequestError(f"model {quote(model.name)} has no chat template; call /v1/completions")
    prompts = encoded([model.chat_prompt(messages)], "messages", model)
    if model.takes_parameters:
        parameters["add_special_tokens"] = False  # the template has put them in
    return text_request({"text": prompts}, parameters, answer, model)


def parse_generate(message: Message, model: Model, is_streamed: bool) -> Request:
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


def _parameters(fields: Fields) -> dict[str, Any]:
    """Takes all that is left."""
    limits = {fields.whole_number(name) for name in ("max_tokens", "max_completion_tokens")} - {None}
    if len(limits) > 1:
        raise RequestError("max_tokens and max_completion_tokens differ; send one of them")
    parameters = {
        "max_tokens": limits.pop() if limits else None,
        "temperature": fields.number("temperature", 0, 2),
        "top_p": fields.number("top_p", 0, 1),
        "seed": fields.whole_number("seed", None),
        "stop": [stop for stop in fields.strings("stop") or () if stop] or None,
        "presence_penalty": fields.number("presence_penalty", -2, 2) or None,
        "frequency_penalty": fields.number("frequency_penalty", -2, 2) or None,
        # vLLM's, which OpenAI's client sends as `extra_body`
        "top_k": fields.whole_number("top_k", None),
        "min_p": fields.number("min_p", 0, 1),
        "min_tokens": fields.whole_number("min_tokens", 0),
        "repetition_penalty": fields.number("repetition_penalty", 0, 100),
        "num_beams": fields.whole_number("num_beams"),  # transformers'
    }
    fields.refuse_the_rest(_HARMLESS, _IDLE)
    return parameters


def _message(sent: Any, prefix: str) -> dict[str, str]:
    fields = Fields(sent, prefix)
    role, content, name = fields.string("role", required=True), fields.take("content"), fields.string("name")
    if role not in _ROLES:
        raise RequestError(f"{prefix}role {quote(role)} is not supported; use system, user or assistant")
    # An earlier answer, sent back as the client gave it, has such keys.
    fields.refuse_the_rest(idle={"tool_calls": ([],), "annotations": ([],), "refusal": ("",)})
    if type(content) is list:
        content = "\n".join(_text_part(part, f"{prefix}content[{index}].") for index, part in enumerate(content))
    if type(content) is not str:
        raise RequestError(f"{prefix}content must be a string or a list of text parts, not {quote(content)}")
    return {"role": _ROLES[role], "content": content} | ({"name": name} if name else {})


def _text_part(sent: Any, prefix: str) -> Any:
    fields = Fields(sent, prefix)
    fields.choice("type", "text")
    text = fields.string("text", required=True)
    fields.refuse_the_rest(harmless=("cache_control",))
    return text


class _Generation(StreamableAnswer):
    output = "generated_text"
    id_prefix = whole_object = piece_object = ""

    def __init__(self, rows: int, fields: Fields, request_id: str, model: Model) -> None:
        super().__init__(rows, bool(fields.switch("stream")))
        options = Fields(fields.take("stream_options") or {}, "stream_options.")
        self._streams_usage = bool(options.switch("include_usage"))
        options.refuse_the_rest(harmless=("include_obfuscation",), idle={"continuous_usage_stats": (False,)})
        name = fields.string("model") or model.name
        self._head = {"id": self.id_prefix + request_id, "created": int(time.time()), "model": name}

    @abstractmethod
    def whole(self, text: str) -> dict[str, Any]:
        """The keys by which a choice holds its text."""

    @abstractmethod
    def delta(self, text: str) -> dict[str, Any]:
        """The keys by which a choice in a stream holds more text."""

    def document(self, outputs: Mapping[str, Tensor]) -> Any:
        rows = enumerate(zip(self.texts(outputs), self._reasons(outputs)))
        choices = [_choice(row, self.whole(text), reason) for row, (text, reason) in rows]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": _usage(outputs)}

    def events(self, row: int, text: str) -> list[Any]:
        return [self._chunk([_choice(row, self.delta(text), None)])]

    def last_events(self, notes: Mapping[str, Tensor]) -> list[Any]:
        ends = [self._chunk([_choice(row, self.delta(""), reason)]) for row, reason in enumerate(self._reasons(notes))]
        usage = [{**self._chunk([]), "usage": _usage(notes)}] if self._streams_usage else []
        return [*ends, *usage, b"[DONE]"]

    def _chunk(self, choices: list[Any]) -> dict[str, Any]:
        return {**self._head, "object": self.piece_object, "choices": choices}

    def _reasons(self, notes: Mapping[str, Tensor]) -> list[str]:
        return self.texts(notes, FINISH_REASON) if FINISH_REASON in notes else ["stop"] * self.rows


class _Completion(_Generation):
    id_prefix = "cmpl-"
    whole_object = piece_object = "text_completion"

    def whole(self, text: str) -> dict[str, Any]:
        return {"text": text}

    delta = whole


class _Chat(_Generation):
    id_prefix = "chatcmpl-"
    whole_object, piece_object = "chat.completion", "chat.completion.chunk"
    _has_named_role = False

    def whole(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def delta(self, text: str) -> dict[str, Any]:
        is_first, self._has_named_role = not self._has_named_role, True
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text} if text else {}}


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


def _choice(row: int, content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {"index": row, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(notes: Mapping[str, Tensor]) -> dict[str, int] | None:
    prompt, completion = total(notes, PROMPT_TOKENS), total(notes, COMPLETION_TOKENS)
    if prompt is None or completion is None:
        return None
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
