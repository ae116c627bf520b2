from __future__ import annotations

from typing import Any

import numpy as np


def handle(rows: Any, context: Any) -> Any:
    """Adds one, and tags each response with its caller. A value of -13 crashes the call."""
    results = []
    for index, row in enumerate(rows or ()):
        values = np.asarray(row["data"] if isinstance(row, dict) else row)
        context.set_response_header(index, "x-served", context.get_request_header(index, "tracestate") or "")
        if (values == -13).any():
            raise ValueError("unlucky")
        results.append(values + 1)
    return results
