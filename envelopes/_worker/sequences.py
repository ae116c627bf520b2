"""Triton's sequence parameters, for a model with TorchServe's `sequenceBatching`.

TorchServe picks a sequence's worker and queue by a header, before any envelope sees the body. So the id cannot be
mapped here, only checked. The start and the end are read by the handler alone, and become the headers that it reads.
"""

from __future__ import annotations

from typing import Any

from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.tensor import Parameters
from envelopes._worker.exchange import Exchange


class SequenceHeaders:
    def __init__(self, context: Any) -> None:
        self._id = context.header_key_sequence_id
        self._flags = {
            "sequence_start": context.header_key_sequence_start,
            "sequence_end": context.header_key_sequence_end,
        }

    def apply(self, parameters: Parameters, exchange: Exchange) -> None:
        sent = exchange.processor.get_request_properties()
        sequence_id = parameters.get("sequence_id")  # to Triton, 0 and "" are no id
        if sequence_id and str(sequence_id) != sent.get(self._id):
            raise RequestError(
                f"parameter sequence_id is {quote(sequence_id)}, but TorchServe tells sequences apart by a header; "
                f"send that id in the header {self._id} as well"
            )
        for name, header in self._flags.items():
            flag = parameters.get(name, False)
            if type(flag) is not bool:
                raise RequestError(f"parameter {name} must be true or false, not {quote(flag)}")
            if flag:
                sent[header] = "true"
