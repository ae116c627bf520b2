"""Reads the settings that are saved with a model against lists of those that we follow.

A model that is served without one of its settings gives other answers than its library does, and nothing shows it. So
a setting that is on no list is refused, as is code in the model's repository, which is never run.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Callable, Optional

from envelopes._tensors.errors import ConfigError

# For each setting, the values that are followed. An empty value, such as null, is as good as none.
Known = Mapping[str, Optional[tuple[Any, ...]]]
ANY = None


class Saved:
    def __init__(self, folder: Path, refuse: Callable[[str], None]) -> None:
        self.folder, self._refuse = folder, refuse

    def read(self, name: str, known: Known) -> dict[str, Any]:
        return self.checked(read_json(self.folder / name), known, name)

    def checked(self, settings: dict[str, Any], known: Known, where: str) -> dict[str, Any]:
        for name, value in settings.items():
            followed = known.get(name, ())
            if followed is not ANY and value not in (None, {}, [], *followed):
                self.refuse(f"the setting {name} in {where}")
        return settings

    def refuse(self, what: str) -> None:
        self._refuse(no_handler_for(what))

    def refuse_own_code(self) -> None:
        for path in sorted(self.folder.glob("*config.json")):
            for name in filter(read_json(path).get, ("auto_map", "custom_pipelines")):
                self.refuse(f"a model with code of its own ({name} in {path.name})")
        if (self.folder / "custom_generate").exists():
            self.refuse("a model with code of its own (custom_generate)")
        if (self.folder / "adapter_config.json").exists():
            self.refuse("an adapter (adapter_config.json) that is not merged into its model")


def no_handler_for(what: str) -> str:
    return f"pack has no handler for {what}; serve it with a handler of your own, given with --handler"


def read_json(path: Path, kind: type = dict) -> Any:
    """A file that is absent holds no settings."""
    if not path.exists():
        return kind()
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise ConfigError(f"{path.name} is not JSON: {error}") from None
    if not isinstance(document, kind):
        raise ConfigError(f"{path.name} is not what save_pretrained writes")
    return document
