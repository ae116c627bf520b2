"""Whether calls may be joined into one run of a handler.

A joined run's result is cut among its callers by position. That is right only if the handler treats its rows
independently, and no single run shows it: two boxes for one picture and none for the next look like one for each.
So sharing is earned. The first calls that are joined also run alone, and so do later ones, ever more rarely. At the
first difference, or the first result that does not have a row for each row, the worker stops joining for good.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from envelopes._protocols.model import Model
from envelopes._tensors.datatypes import DTYPES, FLOATS, Array
from envelopes._tensors.tensor import Tensor
from envelopes._worker.faults import logger

# Every call is checked up to the first count. A slow model stops at the second, once the checks have taken this long.
_MOST_CHECKS, _FEWEST_CHECKS, _SECONDS_OF_CHECKS = 1000, 32, 5.0
# Relative to an output's largest value. A batched kernel sums in another order, and on a GPU with fewer digits.
_TOLERANCE, _TOLERANCE_OF_HALVES = 2e-3, 5e-2
_NUMBER = re.compile(rb"(-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)")


class Sharing:
    def __init__(self, model: Model, is_possible: bool = True, is_vouched_for: bool = False) -> None:
        setting = model.settings.share_calls
        self.is_on = is_possible and setting is not False
        self.is_checked = not (setting or is_vouched_for)
        self._model_name = model.name
        self._joined = self._next_check = self._checks = 0
        self._seconds = 0.0

    def is_due_a_check(self, calls: int) -> bool:
        self._joined += calls
        return self.is_checked and self._joined >= self._next_check

    def count_check(self, seconds: float) -> None:
        self._checks += 1
        self._seconds += seconds
        if self._checks >= (_FEWEST_CHECKS if self._seconds >= _SECONDS_OF_CHECKS else _MOST_CHECKS):
            self._next_check = 2 * self._joined

    def check_count(self, results: int, rows: int) -> None:
        """For row handlers. Many answer a bad batch with one error, and shortfalls alone never add up by chance."""
        if results > rows:
            self.stop(f"a call of {rows} row{'s' * (rows != 1)} gave {results} results")

    def stop(self, reason: str) -> None:
        if self.is_on:
            self.is_on = False
            logger.warning(
                "Requests to %r will no longer share a call in this worker, because %s. "
                "Set envelope.share_calls to false, so that they never do",
                self._model_name,
                reason,
            )


def differing(first: Mapping[str, Tensor], second: Mapping[str, Tensor], rows: tuple[int, int] = (0, 0)) -> set[str]:
    """The outputs that are not the same. A number may be the count of `rows` in each run, which is nobody's data."""
    names = first.keys() | second.keys()
    return {name for name in names if not (name in first and name in second and _same(first[name], second[name], rows))}


def _same(first: Tensor, second: Tensor, rows: tuple[int, int]) -> bool:
    if (first.datatype, first.shape) != (second.datatype, second.shape):
        return False
    one, other = first.numpy(), second.numpy()
    if first.datatype != "BYTES" and one.tobytes() == other.tobytes():
        return True
    if first.datatype == "BYTES":
        return all(_same_text(*texts, rows) for texts in zip(one.flat, other.flat))
    if first.datatype in FLOATS:
        return _are_close(one.astype(np.float64), other.astype(np.float64), rows)
    return bool(((one == other) | ((one == rows[0]) & (other == rows[1]))).all())


def _same_text(first: bytes, second: bytes, rows: tuple[int, int]) -> bool:
    """A JSON result, such as a classifier's scores, may differ in the last digits of its fractions."""
    if first == second:
        return True
    ours, theirs = _NUMBER.split(first), _NUMBER.split(second)
    if ours[::2] != theirs[::2]:
        return False
    fractions, counts = [], tuple(b"%d" % count for count in rows)
    for pair in zip(ours[1::2], theirs[1::2]):
        if not b"".join(pair).replace(b"-", b"").isdigit():
            fractions.append([float(number) for number in pair])
        elif pair[0] != pair[1] and pair != counts:
            return False
    one, other = np.array(fractions).reshape(-1, 2).T
    return _are_close(one, other, rows)


def _are_close(first: Array, second: Array, rows: tuple[int, int]) -> bool:
    finite = second[np.isfinite(second)]
    scale = np.abs(finite).max(initial=0)
    if np.array_equal(finite, np.trunc(finite)) and scale < 2**24 and np.array_equal(first, np.trunc(first)):
        scale = 0  # counts and ids, whatever their datatype
    with np.errstate(over="ignore"):  # a model that works in halves may hand them over as any float
        are_halves = any(np.array_equal(finite.astype(DTYPES[half]), finite) for half in ("FP16", "BF16"))
    tolerance = scale * (_TOLERANCE_OF_HALVES if are_halves else _TOLERANCE)
    is_close = np.isclose(first, second, 0, tolerance, equal_nan=True)
    return bool((is_close | ((first == rows[0]) & (second == rows[1]))).all())
