"""What a dialect may know about the model that it serves."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Callable

from envelopes._schema.schema import Schema, signatures
from envelopes._schema.signature import Signature
from envelopes._tensors.settings import Settings


@dataclass(frozen=True)
class Model:
    name: str = ""
    version: str = ""
    settings: Settings = field(default_factory=Settings)
    schema: Schema = field(default_factory=Schema)
    takes_rows: bool = False  # a row handler, rather than a TensorHandler
    takes_bare_values: bool = False  # a row handler with BaseHandler's own preprocess
    batch_size: int = 1
    takes_parameters: bool = True
    chat_prompt: Callable[[list[dict[str, str]]], str] | None = None  # makes a prompt of a chat's messages
    encoder: Any = None  # a packed text model's `Tokens`

    @cached_property
    def takes(self) -> Signature:
        return signatures(self.schema)[0]

    @cached_property
    def gives(self) -> Signature:
        return signatures(self.schema)[1]
