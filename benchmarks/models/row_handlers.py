"""Ordinary TorchServe handlers, which run unchanged behind the stock envelopes and behind ours."""

from __future__ import annotations

from typing import Any

import numpy as np


def nothing(rows: Any, context: Any) -> Any:
    return rows and [b"{}"] * len(rows)


def echo(rows: Any, context: Any) -> Any:
    return rows and [row["data"] for row in rows]


def mean(rows: Any, context: Any) -> Any:
    values = [row["data"] if isinstance(row, dict) else row for row in rows or ()]
    return [np.asarray(value, "float32").mean(axis=(-2, -1)).tolist() for value in values]
