"""Says all that a handler can see of a request and of its worker."""

import asyncio
import os
import sys
import time

from ts.handler_utils.utils import send_intermediate_predict_response
from ts.metrics.dimension import Dimension
from ts.metrics.metric_type_enum import MetricTypes
from ts.utils.util import PredictionException

_NOT_COMPARED = {"host", "envelopes-dialect"}


def handle(rows, context):
    return rows and [_answer(row, index, context) for index, row in enumerate(rows)]


def later(rows, context):
    async def answer():
        await asyncio.sleep(0)
        return handle(rows, context)

    # TorchServe loses an async worker that loads before its frontend has begun to wait.
    return answer() if rows else time.sleep(2)


def _answer(row, index, context):
    kind = context.get_request_header(index, "x-kind")
    if kind == "decline":
        raise PredictionException("it's <off> the menu", 422)
    if kind in ("crash", "memory"):
        raise MemoryError if kind == "memory" else ValueError("a secret")
    if kind == "status":
        context.set_response_status(202, "Accepted", index)
        context.set_response_content_type(index, "text/csv")
        context.set_response_header(index, "x-own", "mine")
    if kind == "stream":
        for word in ("one ", "two "):
            send_intermediate_predict_response([word], context.request_ids, "ok", 200, context)
    if kind == "metrics":
        context.metrics.add_counter("Orders", 2)
        context.metrics.add_size("Payload", 1.5, None, "MB", [Dimension("Stage", "read")])
        context.metrics.add_metric("Spread", 0.3, "s", metric_type=MetricTypes.HISTOGRAM)
    if kind == "worker":
        properties, folder = dict(context.system_properties), os.getcwd()
        is_at_home = os.path.samefile(properties.pop("model_dir"), folder) and folder in sys.path
        variables = {name: os.environ.get(name) for name in ("TS_DECODE_INPUT_REQUEST", "TS_IPEX_ENABLE", "WITHHELD")}
        return [
            context.model_name,
            context.manifest["model"],
            properties,
            context.model_yaml_config,
            is_at_home,
            variables,
        ]
    headers = context.get_all_request_header(index)
    return repr([list(row.items()), sorted(pair for pair in headers.items() if pair[0].lower() not in _NOT_COMPARED)])
