"""Reads the elements of a BYTES input as pictures."""

from __future__ import annotations

import io
from typing import Any

from envelopes._core.errors import RequestError

# Pillow knows dozens more, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_MAX_PIXELS = 64_000_000
_MAX_ASPECT_RATIO = 100  # processors scale the short side up, and the long one with it


def decoded(name: str, index: int, element: bytes) -> Any:
    """An upright RGB picture. Its size is checked before its pixels are read."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    where = f"input {name!r}: element {index}"
    try:
        image = Image.open(io.BytesIO(element), formats=_FORMATS)
        width, height = image.size
        if width * height <= _MAX_PIXELS and max(image.size) <= _MAX_ASPECT_RATIO * min(image.size):
            return ImageOps.exif_transpose(image).convert("RGB")
    except UnidentifiedImageError:
        hint = '; mark base64 with the parameter content_type: "base64"' if element and element.isascii() else ""
        raise RequestError(f"{where} is not an image in {', '.join(_FORMATS)}{hint}") from None
    except Image.DecompressionBombError:
        raise RequestError(f"{where} has more than {_MAX_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise RequestError(f"{where} is a damaged image: {error}") from None
    raise RequestError(
        f"{where} is {width} by {height} pixels; an image may have {_MAX_PIXELS:,}, "
        f"and be {_MAX_ASPECT_RATIO} times as long as wide"
    )
