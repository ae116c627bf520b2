"""Puts an unpacked archive on a host, by TorchServe's own loader, and asks the model what it takes and gives."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import ts
from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl
from ts.model_loader import TsModelLoader

from envelopes._protocols.call import SCHEMA
from envelopes._tensors.messages import JSON
from envelopes._worker.call import WorkerCall
from envelopes._worker.envelope import batcher_behind, handler_of, is_enveloped
from envelopes._worker.handler_calls import HandleFunction
from envelopes._worker.host import Host, InProcess
from envelopes._worker.loading import read_settings

DEFAULT_METRICS_CONFIG = Path(ts.__file__).parent / "configs" / "metrics.yaml"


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
    if "torch._dynamo" in sys.modules:
        from envelopes._worker.compiling import check_compiler

        check_compiler(handler_of(loaded._entry_point))
    return host_of(loaded._entry_point, loaded.context)


def host_of(entry_point: HandleFunction, context: Any) -> Host:
    return Host(entry_point, context, batcher_behind(entry_point, context))


def schema_of(host: Host) -> bytes | None:
    """None where no envelope is there to ask. Asking makes it read its settings, so that a wrong one fails the load."""
    if not (is_enveloped(host.entry_point) and read_settings(host.context.model_yaml_config or {}).enabled):
        return None
    call = WorkerCall("schema", {}, JSON, b"{}")
    call.verb = SCHEMA
    host.run([call], InProcess())
    return call.reply.body if call.reply and call.reply.status == 200 else None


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
