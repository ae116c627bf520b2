"""`Call`: one request to a model, from the route that took it to the batcher that answers it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from envelopes._tensors.messages import Body

Parts = Sequence[Body]  # a body in the pieces in which it came, since joining them would copy it

# Verbs.
PREDICT, EXPLAIN, DESCRIBE, SCHEMA = "predict", "explain", "describe", "schema"
# Kinds of route: /v1, /v2 and gRPC; /predictions and /explanations; /invocations. Handlers can tell them apart.
PROTOCOL_ROUTE, TORCHSERVE_ROUTE, SAGEMAKER_ROUTE = "protocol", "torchserve", "sagemaker"
WORKFLOW_ROUTE = "workflow"  # a step, which reaches a row handler as with no envelope


class Call:
    """Its body is not parsed until it reaches a worker. The engine notes on it where the time went, if it can tell."""

    verb = PREDICT
    dialect = ""  # the route's; if it has none, the worker detects one
    route = PROTOCOL_ROUTE
    url_path = ""  # on TorchServe's routes, whatever follows the version
    fields: Sequence[tuple[str, bytes]] = ()  # of the row: SageMaker's query, or in place of a body, a step's inputs
    names_version = False
    sequence_id = ""
    sequence_start = sequence_end = False
    deadline = math.inf  # like every time here, on the monotonic clock

    origin: Any = None  # the server's record of it, until it ends

    queue_seconds: float | None = None
    handler_began = 0.0
    handler_seconds: float | None = None
    batch_size: int | None = None  # how many calls the handler ran together with it, itself included

    def __init__(self, id: str, headers: dict[str, str], content_type: str, body: Parts, size: int) -> None:
        self.id = id  # unique, whatever the caller calls it
        self.headers = headers  # the caller's own, spelt as they were sent
        self.content_type = content_type
        self.body = body
        self.size = size
