"""What the archives of `envelopes pack` import.

Archives outlive releases. `entry_point`, and the meaning of a recipe of each format version, must never change.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Callable

from envelopes._tensors.errors import ConfigError, quote

__all__ = ["entry_point"]

_RECIPE_FILE = "envelopes-model.json"
_FORMAT_VERSION = 2


def entry_point(handler_file: str) -> Callable[[Any, Any], Any]:
    """The `handle` function for the unpacked archive that `handler_file` lies in."""
    from envelopes._worker.wrapping import wrap
    from envelopes.packed._huggingface import TASKS
    from envelopes.packed._onnx_model import OnnxModel
    from envelopes.packed._table_model import TableModel
    from envelopes.packed._torch_model import TorchModel

    handlers: dict[str, Callable[[Any], Any]] = {"torch": TorchModel, "onnx": OnnxModel, "table": TableModel, **TASKS}
    recipe = json.loads(Path(handler_file).with_name(_RECIPE_FILE).read_bytes())
    if recipe["format_version"] not in range(1, _FORMAT_VERSION + 1) or recipe["kind"] not in handlers:
        raise ConfigError(
            f"a later release packed this archive (format version {quote(recipe['format_version'])}, "
            f"kind {quote(recipe.get('kind'))}); upgrade torchserve-envelopes"
        )
    return wrap(handlers[recipe["kind"]](recipe))
