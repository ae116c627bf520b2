"""A management call's parameters. TorchServe passes over one that it does not know or cannot read; here it is a 400."""

from __future__ import annotations

import difflib
import json
from collections.abc import Collection
from typing import Any

from envelopes._engine.errors import Refusal
from envelopes._server.http.request import HttpRequest, query_of
from envelopes._tensors.errors import quote

_MOST = 2**31 - 1  # TorchServe counts in 32 bits
_MOST_BYTES = 1 << 16


def bad_request(message: str) -> Refusal:
    return Refusal(400, message, "BadRequestException")


class Parameters:
    def __init__(self, pairs: Collection[tuple[str, Any]], known: Collection[str]) -> None:
        self._values: dict[str, Any] = {}
        for name, value in pairs:
            if name not in known:
                close = difflib.get_close_matches(name[:100], known, 1)
                advice = f"did you mean {close[0]}?" if close else f"it takes {', '.join(known) or 'none'}"
                raise bad_request(f"{quote(name)} is not a parameter of this call; {advice}")
            if name in self._values and self._values[name] != value:
                raise bad_request(f"{name} is given twice")
            self._values[name] = value

    @classmethod
    async def of(cls, request: HttpRequest, *known: str) -> Parameters:
        """Those of the query, and of a JSON object in the body."""
        parts = await request.body()
        if request.size > _MOST_BYTES:
            raise bad_request("the body is too large for parameters; put an archive in the model store")
        body = b"".join(parts)
        try:
            fields = json.loads(body) if body.strip() else {}
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise bad_request("the body is not a JSON object; send the parameters as one, or in the query")
        return cls([*query_of(request), *fields.items()], known)

    def raw(self, name: str) -> Any:
        return self._values.get(name)

    def text(self, name: str) -> str:
        value = self._values.get(name)
        if value is not None and not isinstance(value, str):
            raise bad_request(f"{name} must be text, not {quote(value)}")
        return value or ""

    def whole(self, name: str, least: int, most: int = _MOST) -> int | None:
        value = self._values.get(name)
        if value is None:
            return None
        text = str(value)
        digits = text.removeprefix("-")
        if not (digits.isascii() and digits.isdigit() and len(digits) <= 10 and least <= int(text) <= most):
            bounds = f"from {least}" if most == _MOST else f"from {least} to {most}"
            raise bad_request(f"{name} must be a whole number {bounds}, not {quote(value)}")
        return int(text)

    def flag(self, name: str, default: bool) -> bool:
        value = self._values.get(name)
        if value is not None and str(value).lower() not in ("true", "false"):
            raise bad_request(f"{name} must be true or false, not {quote(value)}")
        return default if value is None else str(value).lower() == "true"
