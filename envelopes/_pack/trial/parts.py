"""A pipeline is tried on the models in the store that it is packed into."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from pathlib import Path

from envelopes._archive import archives_in, read_archive, version_order, whole_number
from envelopes._pipelines.local import LocalLink
from envelopes._tensors.errors import ConfigError
from envelopes.testing import LocalModel


def link_to_store(store: Path) -> LocalLink:
    @cache
    def find(name: str, version: str) -> LocalModel | None:
        found = []
        for path in archives_in(store) if store.is_dir() else ():
            with suppress(ConfigError):  # another model's fault
                found.append(read_archive(path))
        number = whole_number(version)
        found = [one for one in found if one.name == name]
        named = [
            one for one in found if version in ("", one.version) or number == whole_number(one.version) is not None
        ]
        return LocalModel.load(max(named, key=lambda one: version_order(one.version)).path) if named else None

    return LocalLink(find, f"it is not in {store}; pack it first, or name its store with --model-store")
