"""`GET /execution-parameters`: how a SageMaker batch transform should send its input, unless the job says otherwise."""

from __future__ import annotations

from envelopes._engine.errors import UNAVAILABLE, Refusal
from envelopes._schema.schema import Schema
from envelopes._server.data_plane import DataPlane
from envelopes._server.http.request import HttpRequest
from envelopes._server.http.routing import GET, Route, document
from envelopes._server.observe.record import RequestRecord
from envelopes._tensors.messages import Reply

_USUAL_PAYLOAD_MB = 6
_MOST_MB_IN_FLIGHT = 100  # SageMaker's bound on the payload times the concurrency


async def execution_parameters(plane: DataPlane, request: HttpRequest, record: RequestRecord) -> Reply:
    """Enough requests at once to fill each worker's batch. Among several models, what suits them all."""
    if why_not := plane.why_not_ready():
        raise Refusal(503, why_not, UNAVAILABLE)
    servables = [plane.catalogue.find(name) for name in plane.catalogue.names()]
    schemas = [await plane.engine.schema(servable) for servable in servables]
    payload_mb = max(1, min(_USUAL_PAYLOAD_MB, plane.max_bytes >> 20))  # 0 would mean no limit
    places = min(len(servable.workers) * servable.settings.batch_size for servable in servables)
    return document(
        {
            "MaxConcurrentTransforms": max(1, min(places, _MOST_MB_IN_FLIGHT // payload_mb)),
            "BatchStrategy": "MULTI_RECORD" if all(map(_takes_tables, schemas)) else "SINGLE_RECORD",
            "MaxPayloadInMB": payload_mb,
        }
    )


def _takes_tables(schema: Schema) -> bool:
    """Whether a body of many lines surely gets an answer for each.

    A model of one text would read them as one long text, and a handler with no schema may do anything. Either would
    give one answer for many records, with a 200. Sending records singly is slower, but right for every model.
    """
    is_one_blob = len(schema.inputs) == 1 and schema.inputs[0].datatype == "BYTES"
    has_rows = all(spec.shape[:1] == (-1,) and not spec.is_opaque for spec in schema.inputs)
    return bool(schema.inputs) and has_rows and not is_one_blob and not schema.formats()["input_translator"]


ROUTES = (Route(GET, "/execution-parameters", execution_parameters),)
