"""What one listener asks of its callers."""

from __future__ import annotations

from typing import NamedTuple

from envelopes._server.access.keys import KeyFile
from envelopes._server.access.tls import ServerTls


class Access(NamedTuple):
    keys: KeyFile | None = None
    tls: ServerTls | None = None
    origins: tuple[str, ...] = ()  # whose pages may call it from a browser
    refuses_pages: bool = False  # even their reading
