"""Turns a conversation into a prompt, by the model's own chat template."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from envelopes._tensors.errors import RequestError


def prompt_for(tokenizer: Any, messages: Sequence[Mapping[str, str]], max_length: int) -> str:
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        raise RequestError("this model has no chat template, so it takes a plain prompt and not messages")
    if not 0 < len(messages) <= max_length:
        raise RequestError(f"there are {len(messages):,} messages, and the model's context takes 1 to {max_length:,}")
    try:
        return str(tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False))
    except TemplateError as error:  # how a template refuses, say, roles that do not alternate
        raise RequestError(f"the messages do not fit the model's chat template: {error!s:.200}") from None
