"""The models and versions that are served. Only what is found here is ever named to an engine."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from envelopes._archive import version_order, whole_number
from envelopes._engine.errors import UNAVAILABLE, Refusal
from envelopes._engine.servable import Servable
from envelopes._tensors.errors import quote


class Catalogue:
    def __init__(self) -> None:
        self._models: dict[str, list[Servable]] = {}  # the first of a name is its default
        self._has_been_ready = False
        self.needs_a_model = True  # to be ready; TorchServe itself does not
        self.trouble = ""  # why the engine as a whole cannot be reached
        self.main_of_split: Callable[[str], Servable | None] = lambda name: None

    def add(self, servable: Servable) -> Servable | None:
        """Takes the place of any with its name and version, and returns that one."""
        versions = self._models.setdefault(servable.name, [])
        for position, other in enumerate(versions):
            if other.version == servable.version:
                versions[position] = servable
                return other
        versions.append(servable)
        return None

    def remove(self, servable: Servable) -> None:
        """If it was the default, the highest that is ready follows it; a shadow, or one that has failed, only last."""
        if self.is_default(servable) and (successor := self.successor_of(servable)):
            self.set_default(successor)
        if rest := [one for one in self._models.pop(servable.name, []) if one is not servable]:
            self._models[servable.name] = rest
        self._has_been_ready &= bool(self._models)

    def successor_of(self, servable: Servable) -> Servable | None:
        others = [one for one in self.versions(servable.name)[::-1] if one is not servable]
        return min(others, key=lambda one: (not one.is_ready, one.has_failed, one.is_shadow), default=None)

    def set_default(self, servable: Servable) -> None:
        self._models.get(servable.name, []).sort(key=lambda one: one is not servable)

    def replace_all(self, servables: Iterable[Servable]) -> None:
        self._models = {}
        for servable in servables:
            self.add(servable)
        self._has_been_ready &= bool(self._models)

    def is_default(self, servable: Servable) -> bool:
        return self.lookup(servable.name) is servable

    def names(self) -> list[str]:
        return sorted(self._models)

    def servables(self) -> list[Servable]:
        return [servable for name in self.names() for servable in self.versions(name)]

    def versions(self, name: str) -> list[Servable]:
        """Lowest first."""
        return sorted(self._models.get(name, ()), key=lambda servable: version_order(servable.version))

    def lookup(self, name: str, version: str = "") -> Servable | None:
        """No version means the default."""
        versions = self._models.get(name)
        if not versions or not version:
            return versions[0] if versions else None
        for servable in versions:
            if servable.version == version:
                return servable
        number = whole_number(version)
        return next((one for one in versions if number is not None and whole_number(one.version) == number), None)

    def serving(self, name: str, version: str = "") -> Servable | None:
        """The version that speaks for a model. While its traffic is split, that need not be its default."""
        return (None if version else self.main_of_split(name)) or self.lookup(name, version)

    def find(self, name: str, version: str = "") -> Servable:
        if self.trouble:
            raise Refusal(503, self.trouble, UNAVAILABLE)
        servable = self.lookup(name, version)
        if servable is not None:
            return servable
        if name not in self._models:
            raise Refusal(404, f"model {quote(name)} is not found", "ModelNotFoundException")
        known = quote([servable.version for servable in self.versions(name)])
        raise Refusal(
            404, f"model {quote(name)} has no version {quote(version)}; it has {known}", "ModelVersionNotFoundException"
        )

    def why_not_ready(self) -> str | None:
        """The server waits for the models that it started with, and for any that has served and lost its workers.

        A model that is added later, is scaled to zero on purpose, or fails to load on demand, takes nothing away. Nor
        does one whose share of a split another version can take, or a faulty canary would stop every replica. But a
        server that had no model becomes ready only when one can answer.
        """
        servables = self.servables()
        if self.trouble or (self.needs_a_model and not servables):
            self._has_been_ready = False
            return self.trouble or "there are no models"
        waiting = sorted((one for one in servables if not one.is_ready), key=lambda one: one.is_switched_off)
        if self._has_been_ready or not self.needs_a_model or len(waiting) < len(servables):
            waiting = list(filter(self._is_missed, waiting))
        self._has_been_ready |= not waiting
        return str(waiting[0].unavailable()) if waiting else None

    def _is_missed(self, servable: Servable) -> bool:
        if servable.is_switched_off or servable.is_shadow or (servable.is_on_demand and servable.load_error):
            return False
        stand_in = self.main_of_split(servable.name)
        if stand_in and stand_in.is_ready and (servable.has_loaded or servable.load_error):
            return False
        return servable.is_required or servable.has_loaded
