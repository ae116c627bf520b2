"""Which sites' pages may make a browser call the server.

A browser sends any page's GET or simple POST, even to loopback, and only hides the answer. So the server must refuse
those itself. A page cannot forge what the browser says of it:

- `Sec-Fetch-Site` settles it, whatever a proxy has done to `Host`. It is sent over HTTPS and to loopback.
- Over plain HTTP, `Origin` is compared with `Host`. But anyone can point a name of their own at 127.0.0.1, so on a port
  that only loopback guards, a page is our own only under an address or `localhost`.
- A GET over plain HTTP has neither header, and need not have a `Referer`. Only the kind of caller tells.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from envelopes._engine.errors import Refusal
from envelopes._tensors.errors import quote

_ANY = "*"
_REMEMBERED_SECONDS = "600"
_ORIGIN = re.compile(r"(https?)://([^/?#]+)")
_LOCAL_HOST = re.compile(r"([\d.]+|\[[\da-f:.]+\]|(.+\.)?localhost)(:\d+)?")

Headers = Mapping[str, str]


class Origins:
    """Cookies are never allowed: a page sends its key in a header, as any other caller does."""

    def __init__(self, origins: Sequence[str], trusts_names: bool) -> None:
        self._origins = frozenset(origins)
        self._trusts_names = trusts_names

    def is_from_other_site(self, asked: Headers) -> bool:
        if "sec-fetch-site" in asked:
            return asked["sec-fetch-site"] not in ("same-origin", "none")  # the latter is the address bar
        # PowerShell calls itself Mozilla too, but names no language.
        if "origin" not in asked and not ("accept-language" in asked and "Mozilla/" in asked.get("user-agent", "")):
            return False
        page = _ORIGIN.fullmatch(_origin_of(asked))
        if page is None or page[2] not in (asked.get("host"), asked.get("x-forwarded-host")):
            return True
        return not (self._trusts_names or page[1] == "https" or _LOCAL_HOST.fullmatch(page[2]))

    def refusal(self, asked: Headers) -> Refusal | None:
        """For a request that would run a model, or change something."""
        origin = _origin_of(asked)
        return _refusal(origin) if self.is_from_other_site(asked) and not self._allows(origin) else None

    def preflight(self, asked: Headers) -> Headers:
        if not self._allows(origin := _origin_of(asked)):
            raise _refusal(origin)
        return {
            "access-control-allow-methods": asked["access-control-request-method"],
            "access-control-allow-headers": asked.get("access-control-request-headers", ""),
            "access-control-max-age": _REMEMBERED_SECONDS,
        }

    def marked(self, asked: Headers, headers: Headers) -> Headers:
        """A response's headers, with those that let an allowed page read it."""
        if not self._origins:
            return headers
        origin = asked.get("origin", "")
        marked = {**headers, "vary": f"{headers['vary']}, Origin" if "vary" in headers else "Origin"}
        if origin and self._allows(origin):
            marked["access-control-allow-origin"] = origin if origin in self._origins else _ANY
            marked["access-control-expose-headers"] = ", ".join(["x-request-id", *headers])
        return marked

    def _allows(self, origin: str) -> bool:
        return origin in self._origins or _ANY in self._origins


def _origin_of(asked: Headers) -> str:
    referrer = _ORIGIN.match(asked.get("referer", ""))
    return asked.get("origin", referrer[0] if referrer else "null")


def _refusal(origin: str) -> Refusal:
    return Refusal(403, f"pages from {quote(origin)} may not call this server (envelopes serve --cors-origin)")
