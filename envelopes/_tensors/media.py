"""Media types, Content-Type parameters and Accept negotiation."""

from __future__ import annotations

from collections.abc import Sequence
from email.message import Message as MimeHeaders
from functools import lru_cache

from envelopes._tensors.errors import NotAcceptable, quote

NPY_TYPES = ("application/x-npy", "tensor/pt")  # the SDK writes a torch tensor as npy
NPZ = "application/x-npz"
JSON_LINES_TYPES = ("application/jsonlines", "application/jsonl", "application/x-ndjson")


@lru_cache(maxsize=64)
def media_parameter(content_type: str, name: str) -> str | None:
    headers = MimeHeaders()
    headers["content-type"] = content_type
    value = headers.get_param(name)
    return value if isinstance(value, str) else None


def acceptable(accept: str | None, offers: Sequence[str]) -> list[str]:
    """Those of `offers` that `accept` allows, best first. Ties go to the caller's order, then to ours."""
    if not accept or accept == "*/*":
        return list(offers)
    ranges = _media_ranges(accept)
    ranked = []
    for offer in offers:
        # The most specific range decides, so `text/csv;q=0` holds beside `*/*`.
        for vagueness, pattern in enumerate((offer, offer.partition("/")[0] + "/*", "*/*")):
            if pattern in ranges:
                quality, position = ranges[pattern]
                if quality > 0:
                    ranked.append(((-quality, vagueness, position), offer))
                break
    if not ranked:
        raise NotAcceptable(f"Accept {quote(accept)} allows none of {', '.join(dict.fromkeys(offers))}")
    return [offer for _, offer in sorted(ranked, key=lambda pair: pair[0])]


@lru_cache(maxsize=64)
def _media_ranges(accept: str) -> dict[str, tuple[float, int]]:
    ranges: dict[str, tuple[float, int]] = {}
    for position, item in enumerate(accept.lower().split(",")):
        try:
            quality = float(media_parameter(item, "q") or 1)
        except ValueError:
            quality = 1.0
        pattern = item.partition(";")[0].strip()
        ranges.setdefault("*/*" if pattern in ("*", "") else pattern, (quality, position))
    return ranges
