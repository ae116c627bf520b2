"""Calls for requests in no dialect, which reach a row handler and are answered as with no envelope."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from envelopes._protocols.detect import DIALECT_HEADER, PLAIN
from envelopes._protocols.model import Model
from envelopes._tensors.errors import LimitError, ResultError
from envelopes._tensors.json_reader import detached
from envelopes._tensors.messages import JSON, Body, Reply, Request
from envelopes._tensors.tensor import is_torch_tensor
from envelopes._tensors.torchserve_errors import torchserve_error
from envelopes._worker.calls import Caller, HandleFunction, Job, Sharing, WrongCount
from envelopes._worker.deadline import OutOfTime
from envelopes._worker.exchange import Exchange
from envelopes._worker.faults import fault_reply, logger, plain_fault_reply
from envelopes._worker.replies import check_reply_size

_NO_REQUEST = Request()
_SYMPTOMS_OF_BYTES = (TypeError, AttributeError, ValueError, LookupError, AssertionError)
_DECODING_HINT = (
    "the handler was given the body as bytes, since decode_input_request is false. "
    "If it expects JSON or text to be decoded, set that to true in config.properties"
)


class PlainCalls:
    """The messages of its errors are TorchServe's own."""

    def __init__(self, handle: HandleFunction, model: Model, sharing: Sharing) -> None:
        self.sharing = sharing
        self._handle = handle
        self._model = model

    def job(self, exchange: Exchange) -> Job:
        may_share = self._model.settings.share_calls and not exchange.is_explain and not exchange.is_describe
        return Job(self, exchange, _NO_REQUEST, exchange.row, 1, "plain rows" if may_share else None)

    async def run(self, jobs: Sequence[Job], caller: Caller) -> Sequence[Any]:
        rows = [job.payload for job in jobs]
        results = await caller.invoke(
            partial(self._handle, detached(rows) if len(rows) > 1 else rows), [job.exchange for job in jobs]
        )
        if jobs[0].key is not None and isinstance(results, list):
            self.sharing.check_count(len(results), len(jobs))
        return checked_results(results, len(jobs))

    def finish(self, job: Job, part: Any) -> None:
        body = serialised(part)
        check_reply_size(body, self._model)
        job.exchange.answer_as_handler_did(body)

    def failure(self, job: Job, error: BaseException, is_shared: bool) -> Reply:
        if isinstance(error, LimitError):
            return fault_reply(error, job.exchange, is_shared=is_shared)
        if isinstance(error, OutOfTime):
            return torchserve_error(error.status, str(error), "ServiceUnavailableException")
        reply = plain_fault_reply(error, job.exchange.name_in_log, is_shared)
        if isinstance(error, _SYMPTOMS_OF_BYTES) and _was_left_undecoded(job.exchange):
            logger.warning("Request %s: %s", job.exchange.id, _DECODING_HINT)
            if reply.status == 503 and job.exchange.headers.get(DIALECT_HEADER) != PLAIN:
                return torchserve_error(503, f"Prediction failed; {_DECODING_HINT}")
        return reply


def _was_left_undecoded(exchange: Exchange) -> bool:
    """Whether TorchServe, by its default, would have given the handler a dict or a `str` in place of bytes."""
    for name, value in exchange.row.items():
        content_type = exchange.field_type(name)
        if isinstance(value, (bytes, bytearray)) and decoded(content_type, value) is not value:
            return True
    return False


def decoded(content_type: str, value: Body) -> Any:
    """What TorchServe makes of a value under `decode_input_request=true`. One that it cannot decode stays bytes."""
    try:
        if content_type == JSON:
            return json.loads(value.decode())
        return value.decode() if content_type.startswith("text") else value
    except (ValueError, RecursionError):
        return value


def checked_results(results: Any, count: int) -> list[Any]:
    if not isinstance(results, list):
        raise WrongCount("Invalid model predict output")
    if len(results) != count:
        raise WrongCount("number of batch response mismatched")
    return results


def serialised(result: Any) -> bytes:
    """The bytes that TorchServe would write. Left to it, one unwritable result would fail the whole batch."""
    if isinstance(result, (bytes, bytearray)):
        return bytes(result)
    if is_torch_tensor(result):
        file = io.BytesIO()
        sys.modules["torch"].save(result, file)
        return file.getvalue()
    try:
        return (result if isinstance(result, str) else json.dumps(result, indent=2)).encode()
    except (TypeError, ValueError) as error:
        raise ResultError("Unsupported model output data type.") from error
