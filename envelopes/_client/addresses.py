"""Servers' addresses as people type and paste them."""

from __future__ import annotations

from urllib.parse import SplitResult, quote, urlsplit


def parse_address(url: str, default_scheme: str, may_have_query: bool = False) -> SplitResult:
    text = str(url).strip()
    try:
        parts = urlsplit(text if "://" in text else f"{default_scheme}://{text}")
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in parts.netloc
    except ValueError:
        is_usable = False
    # A bare port would be read as a host's number.
    if not is_usable or (parts.query and not may_have_query) or text.isdigit():
        raise ValueError(f"{text.rpartition('@')[2]!r} is not a server's address, such as http://localhost:8080")
    return parts._replace(fragment="")


def server_root(address: SplitResult) -> SplitResult:
    """People paste the address of a route. What stands before /v2 is a proxy's prefix, and is kept."""
    path = f"{address.path.rstrip('/')}/"
    for route in ("/v2/models/", "/v2/health/", "/predictions/"):
        path = path.partition(route)[0]
    return address._replace(path=path.rstrip("/").removesuffix("/v2"))


def without_secrets(address: SplitResult) -> str:
    return address._replace(netloc=address.netloc.rpartition("@")[2], query="").geturl()


def v2_path(model: str, version: str | int | None) -> str:
    return _path("v2", "models", model, *([] if version is None else ["versions", str(version)]))


def predictions_path(model: str, version: str | int | None) -> str:
    return _path("predictions", model, *([] if version is None else [str(version)]))


def _path(*segments: str) -> str:
    for segment in segments:
        if segment in ("", ".", ".."):
            raise ValueError(f"{segment!r} is not a model's name or version")
    return "".join(f"/{quote(segment, safe='')}" for segment in segments)
