"""What a caller is told about an exception, and what goes to the log."""

from __future__ import annotations

import asyncio
import logging
import sys
import traceback
from typing import Any

from envelopes._tensors.errors import EnvelopeError, PartRefusal, RequestError, ResultError, quote
from envelopes._tensors.messages import Reply, error_reply
from envelopes._tensors.torchserve_errors import torchserve_error
from envelopes._worker.call import WorkerCall

logger = logging.getLogger("envelopes")

# A handler's sys.exit or cancelled task must cost one request, not the worker.
FAULTS = (Exception, SystemExit, asyncio.CancelledError)

_OUT_OF_MEMORY_TEXTS = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")


class OutOfTime(EnvelopeError):
    status = 503

    def __init__(self) -> None:
        super().__init__("the batch that this request was in ran out of time (responseTimeout); send it again")


def fault_reply(error: BaseException, call: WorkerCall, is_shared: bool = False, advice: str = "") -> Reply:
    """The text of a joined run's error may be about anyone in it. `advice` is for an error that explains nothing."""
    if isinstance(error, (RequestError, OutOfTime)) and not is_shared:
        return error_reply(error.status, str(error))
    log_fault(error, call.name_in_log)
    own_id = getattr(call.request.reply_options, "id", "")
    request = f"request {call.id}" + (f" ({quote(own_id)})" if own_id and own_id != call.id else "")
    if is_out_of_memory(error):
        return error_reply(507, f"out of memory in {request}")
    if not is_shared and isinstance(error, EnvelopeError):
        return error_reply(error.status, f"{type(error).__name__} in {request}: {error}{advice}")
    if not is_shared and (declared := _prediction_exception(error)):
        return error_reply(*declared)
    return error_reply(500, f"{type(error).__name__} in {request}; the server's log has the details{advice}")


def plain_fault_reply(error: BaseException, request_id: str, is_shared: bool) -> Reply:
    """What TorchServe itself answers, for a request that is in no dialect."""
    if isinstance(error, PartRefusal) and not is_shared:
        return torchserve_error(error.status, str(error))
    log_fault(error, request_id)
    status, message = 503, "Prediction failed"
    if isinstance(error, MemoryError) or "CUDA" in _text(error):
        status, message = 507, "Out of resources"
    elif not is_shared and isinstance(error, ResultError):
        message = str(error)
    elif not is_shared:
        status, message = _prediction_exception(error) or (status, message)
    return torchserve_error(507 if status == 413 else status, message)  # the frontend's own habit


def handler_status_reply(status: int, results: Any, phrase: str | None) -> Reply:
    """The answer where the handler set an error status itself. A lone result, if that is text, says why."""
    result = results[0] if isinstance(results, list) and len(results) == 1 else results
    if isinstance(result, dict):
        result = result.get("error") or result.get("message")
    if isinstance(result, (bytes, bytearray)):
        result = result.decode(errors="replace")
    return error_reply(status, result if isinstance(result, str) and result else str(phrase or "the handler refused"))


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(text in _text(error) for text in _OUT_OF_MEMORY_TEXTS)


def log_fault(error: BaseException, request_id: str) -> None:
    """An exception's text may be a caller's, and TorchServe acts on some lines of a worker's log: so it is quoted."""
    lines: list[str] = []
    seen = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        lines += ["caused by\n"] if lines else []
        lines += [*traceback.format_tb(cause.__traceback__), f"{type(cause).__name__}: {_text(cause)[:4000]!r}\n"]
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    logger.error("Request %s failed:\n%s", request_id, "".join(lines).rstrip())


def _prediction_exception(error: Any) -> tuple[int, str] | None:
    module = sys.modules.get("ts.utils.util")
    if module is None or not isinstance(error, module.PredictionException):
        return None
    code = error.error_code
    return int(code) if isinstance(code, int) and 200 <= code <= 599 else 500, str(error.message)


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<unprintable>"
