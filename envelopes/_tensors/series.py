"""pandas' columns, whose gaps, categories and dates numpy has no place for. pandas is never imported here."""

from __future__ import annotations

import sys
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np

from envelopes._tensors.datatypes import EXACT_FLOATS, Array


def is_series(value: object) -> bool:
    """An index counts too, as does a bare array of pandas', such as a `Categorical`."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, (pandas.Series, pandas.Index, pandas.api.extensions.ExtensionArray))


def holds_numpy_numbers(value: Any) -> bool:
    return is_series(value) and isinstance(value.dtype, np.dtype) and value.dtype.kind in "biuf"


def is_frame(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)


def plain(value: Any) -> Any:
    """A cell as one of Python's own values. Dates, spans and intervals become text."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, (date, time, timedelta, np.datetime64, np.timedelta64)):
        return str(value)
    if pandas is not None and isinstance(value, (pandas.Interval, pandas.Period)):
        return str(value)
    return value.item() if isinstance(value, np.generic) else float(value) if isinstance(value, Decimal) else value


def cells(series: Any) -> list[Any]:
    """With None for what is missing, and dates as `to_csv` writes them."""
    series = sys.modules["pandas"].Series(series)
    values = series.astype(str if series.dtype.kind in "Mm" else object)
    return [None if is_gap else plain(value) for value, is_gap in zip(values.tolist(), series.isna().tolist())]


def series_array(series: Any) -> Array:
    """Numbers with a gap become floats, and a missing text is empty. Texts, and what is neither, are objects."""
    if holds_numpy_numbers(series):
        return np.asarray(series)
    dtype = series.dtype.categories.dtype if series.dtype.name == "category" else series.dtype
    dtype = getattr(dtype, "numpy_dtype", dtype)
    values = cells(series)
    present = [value for value in values if value is not None]
    kinds, has_gaps = set(map(type, present)), len(present) < len(values)
    if dtype.kind == "f" or (dtype.kind in "biu" and not has_gaps):
        return np.array(values, dtype)
    if dtype.kind in "biu" or (kinds and kinds <= {bool, int, float}):
        if not any(type(value) is int and abs(value) >= EXACT_FLOATS for value in present):
            return np.array(values, np.float64 if has_gaps else None)
    elif kinds <= {str, bytes}:
        values = ["" if value is None else value for value in values]
    return np.fromiter(values, object, len(values))
