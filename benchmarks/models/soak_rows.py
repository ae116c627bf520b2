from __future__ import annotations

from typing import Any

import numpy as np
from soak_fates import suffer


def handle(rows: Any, context: Any) -> Any:
    """Adds one, and tags each response with its caller."""
    results = []
    for index, row in enumerate(rows or ()):
        values = np.asarray(row["data"] if isinstance(row, dict) else row)
        context.set_response_header(index, "x-served", context.get_request_header(index, "tracestate") or "")
        suffer(values)
        results.append(values + 1)
    return results
