"""Triton's classification extension: an output's highest scores, each as `score:index`."""

from __future__ import annotations

import math

import numpy as np

from envelopes._tensors.datatypes import DTYPES, FLOATS, bytes_array
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.tensor import Tensor, trusted_tensor


def top_classes(tensor: Tensor, count: int) -> Tensor:
    """Axis 0 of a tensor with several axes is the batch; all the others together are the classes."""
    if tensor.datatype not in DTYPES or tensor.datatype in ("BYTES", "BOOL"):
        raise RequestError(f"output {quote(tensor.name)} is {tensor.datatype}, and classification needs numbers")
    batch = tensor.shape[:1] if len(tensor.shape) > 1 else ()
    scores = tensor.numpy().reshape(math.prod(batch), math.prod(tensor.shape[len(batch) :]))
    is_float = tensor.datatype in FLOATS
    if is_float:
        scores = scores.astype(np.float64)
    # Ascending order of the mirrored scores keeps ties in index order, NaN last, and every integer in range.
    ranks = np.argsort(-scores if is_float else ~scores, axis=1, kind="stable")[:, :count]
    best = np.take_along_axis(scores, ranks, axis=1)
    template = b"%f:%d" if is_float else b"%d:%d"
    labels = [template % pair for pair in zip(best.ravel().tolist(), ranks.ravel().tolist())]
    return trusted_tensor(tensor.name, bytes_array(labels, (*batch, ranks.shape[1])), "BYTES")
