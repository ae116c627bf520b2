"""Calls for requests in no dialect, which reach a row handler and are answered as with no envelope."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable

from envelopes._core.errors import LimitError, ResultError
from envelopes._core.json_reader import detached
from envelopes._core.messages import Reply, Request
from envelopes._core.tensor import is_torch_tensor
from envelopes._dialects.model import Model
from envelopes._worker.calls import HandleFunction, Invoke, Job, WrongCount
from envelopes._worker.exchange import Exchange
from envelopes._worker.faults import fault_reply, plain_fault_reply
from envelopes._worker.replies import check_reply_size

_NO_REQUEST = Request()


class PlainCalls:
    """The messages of its errors are TorchServe's own."""

    def __init__(self, handle: HandleFunction, model: Model) -> None:
        self._handle = handle
        self._model = model

    def job(self, exchange: Exchange) -> Job:
        may_share = self._model.settings.share_calls and not exchange.is_explain and not exchange.is_describe
        return Job(self, exchange, _NO_REQUEST, exchange.row, 1, "plain rows" if may_share else None)

    async def run(self, jobs: Sequence[Job], invoke: Invoke, may_retry: Callable[[], bool]) -> Sequence[Any]:
        rows = [job.payload for job in jobs]
        results = await invoke(
            partial(self._handle, detached(rows) if len(rows) > 1 else rows), [job.exchange for job in jobs]
        )
        return checked_results(results, len(jobs))

    def finish(self, job: Job, part: Any) -> None:
        body = serialised(part)
        check_reply_size(body, self._model)
        job.exchange.answer_as_handler_did(body)

    def failure(self, job: Job, error: BaseException, is_shared: bool) -> Reply:
        if isinstance(error, LimitError):
            return fault_reply(error, job.exchange.id, is_shared=is_shared)
        return plain_fault_reply(error, job.exchange.id, is_shared)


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
