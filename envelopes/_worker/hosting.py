"""Puts an unpacked archive on a host, by TorchServe's own loader, and asks the model what it takes and gives."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl
from ts.model_loader import TsModelLoader

from envelopes._protocols.detect import DIALECT_HEADER, SCHEMA_QUERY
from envelopes._tensors.messages import JSON
from envelopes._worker.calls import HandleFunction
from envelopes._worker.envelope import is_enveloped, reaches_envelope_directly
from envelopes._worker.host import DEFAULT_METRICS_CONFIG, Host, HostedRequest
from envelopes._worker.loading import read_settings


def host_archive(
    folder: Path,
    name: str,
    handler: str,
    *,
    gpu_id: int | None,
    batch_size: int,
    envelope: str | None = None,
    limits_image_pixels: bool = True,
    metrics_config: str | None = None,
) -> Host:
    """As in a TorchServe worker, `folder` must be the current folder, and on the import path."""
    metrics = MetricsCacheYamlImpl(metrics_config or str(DEFAULT_METRICS_CONFIG))
    metrics.initialize_cache()
    metrics.model_name = name
    loaded = _Loader().load(name, str(folder), handler, gpu_id, batch_size, envelope, limits_image_pixels, metrics)
    return host_of(loaded._entry_point, loaded.context)


def host_of(entry_point: HandleFunction, context: Any) -> Host:
    return Host(entry_point, context, reaches_envelope_directly(entry_point) and _is_enabled(context))


def schema_query(host: Host) -> HostedRequest | None:
    """The request that a model answers with its schema. None where no envelope is there to take it."""
    if not (is_enveloped(host.entry_point) and _is_enabled(host.context)):
        return None
    return HostedRequest("schema", {"describe": "True", DIALECT_HEADER: SCHEMA_QUERY}, [("body", JSON, b"{}")])


def _is_enabled(context: Any) -> bool:
    return read_settings(context.model_yaml_config or {}).enabled


class _Loader(TsModelLoader):  # type: ignore[misc]
    """On any ImportError, TorchServe looks for a built-in handler of the same name, and reports that it found none."""

    def _load_default_handler(self, handler: str) -> Any:
        try:
            return super()._load_default_handler(handler)
        except ModuleNotFoundError as error:
            is_no_built_in = (error.name or "").startswith("ts.torch_handler.")
            own_error = error.__context__ if is_no_built_in else None
            if own_error is None:
                error.__suppress_context__ = True
                raise
        raise own_error
