"""Inputs for a model that has no example, for the places that show or try a request."""

from __future__ import annotations

import base64
import io
import wave

import numpy as np

from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.datatypes import DTYPES, bytes_array
from envelopes._tensors.tensor import Tensor, trusted_tensor

TEXT = "The weather is fine today."
GREY_PICTURE = base64.b64decode(  # a PNG of 8 by 8 pixels
    "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAIAAABLbSncAAAAFUlEQVR42mNsaGhgwAaYGHCAwSkBADAXAZDUexXGAAAAAElFTkSuQmCC"
)


def silence() -> bytes:
    """A fifth of a second, as a WAV file."""
    file = io.BytesIO()
    with wave.open(file, "wb") as recording:
        recording.setparams((1, 2, 8000, 0, "NONE", ""))
        recording.writeframes(bytes(3200))
    return file.getvalue()


def file_kind(spec: TensorSpec, takes: Signature) -> str | None:
    """`image` or `audio` for an input that takes such files, by the schema's media type or else by its name."""
    family = (takes.media_type or "").partition("/")[0]
    words = family if family in ("image", "audio") else spec.name.lower()
    return next((kind for kind in ("image", "audio") if kind in words), None) if spec.datatype == "BYTES" else None


def made_up_tensor(spec: TensorSpec, takes: Signature, free_size: int = 1) -> Tensor:
    """One row of ones, text, a picture or a recording. `free_size` is that of each later axis that may vary."""
    shape = tuple(size if size >= 0 else free_size if axis else 1 for axis, size in enumerate(spec.shape))
    if spec.datatype != "BYTES":
        return Tensor(spec.name, np.ones(shape, DTYPES[spec.datatype]))
    kind = file_kind(spec, takes)
    text = b"{}" if takes.is_document else TEXT.encode()
    element = GREY_PICTURE if kind == "image" else silence() if kind == "audio" else text
    return trusted_tensor(spec.name, bytes_array([element] * int(np.prod(shape)), shape), "BYTES", is_text=not kind)
