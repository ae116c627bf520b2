"""One direction of a schema: the tensors, and how they travel by default."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from envelopes._schema.spec import TensorSpec
from envelopes._schema.translator import Translator, import_path, import_translator
from envelopes._tensors.errors import ConfigError, quote

# Kinds of table that are read as pandas reads them; see `columns`. In a frame, any column may have gaps or fractions.
COLUMNS, FRAME = "columns", "frame"


@dataclass(frozen=True)
class Signature:
    specs: tuple[TensorSpec, ...] = ()
    media_type: str | None = None
    sample_kind: str | None = None  # array, torch, dict, table, text, bytes, json, document, COLUMNS or FRAME
    translator_path: str | None = None
    given_translator: Translator | None = field(default=None, compare=False, repr=False)
    optional: tuple[TensorSpec, ...] = ()  # further inputs, which the model has defaults for
    with_gaps: tuple[str, ...] = ()  # a table's columns that may lack a value, though their datatype has no NaN

    @classmethod
    def declared(cls, entries: Iterable[Any] | None, where: str) -> Signature:
        if entries is None:
            return cls()
        if not isinstance(entries, (list, tuple)):
            raise ConfigError(f"{where} must be a list of tensors, not {quote(entries)}")
        specs = tuple(
            TensorSpec.from_json(entry.to_json() if isinstance(entry, TensorSpec) else entry, f"{where}[{index}]")
            for index, entry in enumerate(entries)
        )
        signature = cls(specs)
        if len(signature.by_name) < len(specs):
            raise ConfigError(f"{where} names a tensor twice: {signature}")
        return signature

    @classmethod
    def translated(cls, specs: tuple[TensorSpec, ...], sample_kind: str, translator: Translator) -> Signature:
        media_type = translator.content_type.partition(";")[0].strip().lower()
        return cls(specs, media_type, sample_kind, import_path(translator), translator)

    @classmethod
    def from_json(cls, document: Mapping[str, Any], where: str) -> Signature:
        specs = cls.declared(document["tensors"], where).specs
        optional = cls.declared(document.get("optional"), where).specs
        described = (document["media_type"], document["sample_kind"], document["translator"])
        return cls(specs, *described, optional=optional, with_gaps=tuple(document.get("with_gaps", ())))

    def to_json(self) -> dict[str, Any]:
        return {
            "tensors": [spec.to_json() for spec in self.specs],
            "media_type": self.media_type,
            "sample_kind": self.sample_kind,
            "translator": self.translator_path,
            **({"optional": [spec.to_json() for spec in self.optional]} if self.optional else {}),
            **({"with_gaps": self.with_gaps} if self.with_gaps else {}),
        }

    @cached_property
    def by_name(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for spec in self.specs}

    @cached_property
    def translator(self) -> Translator | None:
        """Imported on first use, so that reading an archive's schema runs none of its code."""
        return self.given_translator or (import_translator(self.translator_path) if self.translator_path else None)

    @property
    def is_document(self) -> bool:
        """Whether this is one JSON value of any structure, carried as a BYTES element."""
        return self.sample_kind == "document"

    @cached_property
    def follows_pandas(self) -> bool:
        return self.sample_kind in (COLUMNS, FRAME)

    def may_widen(self, name: str) -> bool:
        """Whether this column of integers or booleans may come as floats."""
        return self.sample_kind == FRAME or name in self.with_gaps

    @cached_property
    def has_columns(self) -> bool:
        """Whether the tensors are the columns of one table."""
        is_table = self.sample_kind == "table" or self.follows_pandas or len(self.specs) > 1
        return is_table and all(spec.shape in ((-1,), (-1, 1)) for spec in self.specs)

    def datatype_of(self, name: str) -> str | None:
        spec = self.by_name.get(name)
        return spec.datatype if spec else None

    def name_at(self, position: int, default: str) -> str:
        return self.specs[position].name if position < len(self.specs) else default

    def __str__(self) -> str:
        return ", ".join(map(str, self.specs))
