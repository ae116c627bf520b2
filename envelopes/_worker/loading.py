"""Learns a model's settings and schema from its archive and its handler."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from envelopes._protocols.model import Model
from envelopes._schema.columns import takes_data_frame
from envelopes._schema.schema import ARCHIVE_FILE, Schema, assemble, overlaid, signatures
from envelopes._schema.signature import COLUMNS, FRAME
from envelopes._tensors.errors import ConfigError
from envelopes._tensors.settings import Settings, check_placement
from envelopes._worker import java_limits
from envelopes._worker.faults import logger
from envelopes._worker.row_calls import takes_bare_values
from envelopes._worker.tensor_calls import takes_parameters


def check_unpacked_archive(folder: Path) -> None:
    """Fails the load on a wrong setting. TorchServe gives an envelope no context until the first request."""
    manifest = folder / "MAR-INF" / "MANIFEST.json"
    name = json.loads(manifest.read_bytes())["model"].get("configFile") if manifest.exists() else None
    config = (yaml.safe_load((folder / name).read_bytes()) if name else None) or {}
    if read_settings(config).enabled:
        _schema(config, None, folder)


def read_settings(config: Mapping[str, Any]) -> Settings:
    check_placement(config)
    settings = Settings.read(config.get("envelope"), os.environ)
    if settings.enabled and config.get("continuousBatching"):
        raise ConfigError(
            "continuousBatching cannot run behind an envelope: TorchServe calls the handler again for each token, "
            "without the request. Set envelope.enabled to false in this model's model-config.yaml"
        )
    return settings


def load_model(context: Any, handler: Any, takes_rows: bool) -> Model:
    config = context.model_yaml_config or {}
    settings = read_settings(config)
    for doubt in check_placement(config):
        _warn_once(doubt)
    if config.get("sequenceBatching"):  # a second try would advance a sequence twice
        settings = dataclasses.replace(settings, retry_alone=False)
    if settings.max_response_bytes is None:
        settings = dataclasses.replace(settings, max_response_bytes=java_limits.reply_limit())
    properties = context.system_properties
    folder = properties.get("model_dir")
    schema = _schema(config, getattr(handler, "schema", None), Path(folder) if folder else None)
    return Model(
        name=context.model_name,
        version=str(((context.manifest or {}).get("model") or {}).get("modelVersion", "")),
        settings=settings,
        schema=schema if takes_rows or not takes_data_frame(handler.predict) else _of_a_table(schema),
        takes_rows=takes_rows,
        takes_bare_values=takes_rows and takes_bare_values(handler),
        batch_size=properties.get("batch_size") or 1,
        takes_parameters=takes_rows or takes_parameters(handler.predict),
        chat_prompt=chat_prompt if callable(chat_prompt := getattr(handler, "chat_prompt", None)) else None,
        encoder=getattr(handler, "_envelopes_tokens", None),
    )


def _of_a_table(schema: Schema) -> Schema:
    """Datatypes that the user declared hold. Those that only a sample showed may widen, as they do in pandas."""
    takes, gives = signatures(schema)
    takes = dataclasses.replace(takes, sample_kind=FRAME if takes.follows_pandas or not takes.specs else COLUMNS)
    if not takes.has_columns:
        raise ConfigError(f"predict takes a DataFrame, so each input must be a column of shape [-1], not {takes}")
    return assemble(takes, gives, schema.example)


@cache
def _warn_once(doubt: str) -> None:
    """A tensor handler is loaded for its own envelope, and again for the server's."""
    logger.warning("%s", doubt)


def _schema(config: Mapping[str, Any], handlers_own: object, folder: Path | None) -> Schema:
    """model-config.yaml overrides the handler, which overrides the archive's file."""
    schema = Schema()
    if folder is not None and (folder / ARCHIVE_FILE).exists():
        schema = Schema.from_json((folder / ARCHIVE_FILE).read_bytes())
        takes, gives = signatures(schema)
        if takes.follows_pandas:  # a gap or a fraction that the sample lacked makes floats of outputs too
            schema = assemble(takes, dataclasses.replace(gives, with_gaps=tuple(gives.by_name)), schema.example)
    if isinstance(handlers_own, Schema):
        schema = overlaid(schema, handlers_own)
    section = config.get("envelope") or {}
    return overlaid(schema, Schema(section.get("inputs"), section.get("outputs")))
