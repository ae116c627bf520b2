"""The source of the file that an archive's manifest names as its handler. It must run under every later release."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_USERS = """import importlib

import envelopes

try:
    module = importlib.import_module({module!r})
except ImportError as error:  # which TorchServe would report as a missing default handler
    raise RuntimeError(f"the handler cannot be imported: {{error}}") from error

handle = envelopes.wrap(module.{attribute})
"""
_SETTINGS = """

# These settings are here, since a model-config.yaml would override the server's timeouts.
class Handler:
    handle = handle

    def initialize(self, context):
        context.model_yaml_config["envelope"] = {settings!r}
        self.handle(None, context)


del handle  # so that TorchServe takes the class
"""

FOR_RECIPE = "from envelopes import packed\n\nhandle = packed.entry_point(__file__)\n"


def for_handler(module: str, attribute: str) -> str:
    return _USERS.format(module=module, attribute=attribute)


def with_settings(source: str, settings: Mapping[str, Any]) -> str:
    """`settings` are the `envelope:` section of an archive that has no model-config.yaml."""
    return source + _SETTINGS.format(settings=dict(settings))
