"""What the gateway does, whichever of REST and gRPC asks for it. Documents are in each protocol's JSON form."""

from __future__ import annotations

from typing import Any

import envelopes
from envelopes._archive.versions import whole_number
from envelopes._core.errors import quote
from envelopes._dialects.auto import DIALECT_HEADER
from envelopes._gateway.catalogue import Catalogue, Servable
from envelopes._gateway.connections import Answer, Parts
from envelopes._gateway.errors import Refusal, too_large
from envelopes._gateway.headers import Headers
from envelopes._gateway.metrics import Call, Metrics
from envelopes._gateway.torchserve import TorchServe

Document = dict[str, Any]

SIGNATURE_NAME = "serving_default"
SERVER_METADATA: Document = {
    "name": "torchserve-envelopes",
    "version": envelopes.__version__,
    "extensions": ["binary_tensor_data", "classification", "model_configuration", "parameters"],
}


class Service:
    def __init__(self, torchserve: TorchServe, catalogue: Catalogue, max_bytes: int) -> None:
        self.torchserve = torchserve
        self.catalogue = catalogue
        self.max_bytes = max_bytes
        self.metrics = Metrics()
        self.is_draining = False

    async def why_not_ready(self) -> str | None:
        return "the server is shutting down" if self.is_draining else await self.catalogue.why_not_ready()

    async def find(self, call: Call, name: str, version: str) -> Servable:
        call.servable = await self.catalogue.find(name, version)
        return call.servable

    async def admit(self, call: Call, name: str, version: str) -> Servable:
        """The servable for an inference request, if it can take one."""
        servable = call.servable = await self.catalogue.find_for_inference(name, version)
        if not servable.takes_requests:
            raise servable.unavailable()
        return servable

    async def infer(
        self, servable: Servable, dialect: str, headers: Headers, body: Parts, explain: bool = False
    ) -> Answer:
        if sum(map(len, body)) > self.max_bytes:
            raise too_large(self.max_bytes)
        if servable.is_workflow and explain:
            raise Refusal(400, f"{quote(servable.name)} is a workflow, and those have no explanations")
        if not servable.is_workflow:  # every node would get the header, with the last one's output as its body
            headers.append((DIALECT_HEADER, dialect))
        target = servable.explain_target if explain else servable.predict_target
        return await self.torchserve.infer(target, headers, body, servable.patience)

    async def v2_metadata(self, servable: Servable) -> Document:
        versions = [one.version for one in self.catalogue.versions(servable.name)]
        return (await self.catalogue.schema(servable)).v2_metadata(servable.name, versions)

    async def triton_config(self, servable: Servable) -> Document:
        batch_size = servable.registration.batch_size
        return (await self.catalogue.schema(servable)).triton_config(servable.name, batch_size if batch_size > 1 else 0)

    async def signatures(self, servable: Servable) -> Document:
        """TF-Serving's `SignatureDefMap`."""
        return {"signature_def": {SIGNATURE_NAME: (await self.catalogue.schema(servable)).signature_def()}}

    def version_statuses(self, servable: Servable, is_version_named: bool) -> list[Document]:
        servables = [servable] if is_version_named else self.catalogue.versions(servable.name)[::-1]
        return [_version_status(one) for one in servables]


def tfserving_version(version: str | None, label: str | None) -> str:
    """The catalogue's name for the version that a TF-Serving request asks for."""
    if label:
        raise Refusal(400, f"the version label {quote(label)} is unknown; TorchServe's models have versions only")
    return "" if not version or whole_number(version) == 0 else version


def tfserving_name_of(servable: Servable) -> str:
    number = whole_number(servable.version)
    return servable.version if number is None else str(number)


def _version_status(servable: Servable) -> Document:
    state = "AVAILABLE" if servable.is_ready else "END" if servable.load_failed else "LOADING"
    code, message = ("UNKNOWN", str(servable.unavailable())) if servable.load_failed else ("OK", "")
    status = {"error_code": code, "error_message": message}
    return {"version": tfserving_name_of(servable), "state": state, "status": status}
