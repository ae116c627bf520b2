"""Keeps requests apart unless the model treats the rows of axis 0 independently."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from envelopes._core.datatypes import FLOATS, Array
from envelopes._core.tensor import Tensor, with_array
from envelopes._packing.trial.workbench import Call, SampleFailed, Workbench
from envelopes._schema.spec import TensorSpec

# Relative to an output's largest value. A batched kernel sums in another order.
_TOLERANCES = {"FP16": 2e-2, "BF16": 5e-2, "FP32": 1e-4, "FP64": 1e-7}


def decide(bench: Workbench, specs: Sequence[TensorSpec], call: Call, obstacle: str = "", max_rows: int = 0) -> None:
    """Decides even at batch size 1, since TorchServe can be given another size when it loads the archive."""
    fixed = [spec.name for spec in specs if spec.shape[:1] != (-1,)]
    if fixed:
        obstacle = f"axis 0 of {fixed[0]!r} is not variable"
    elif not obstacle and not _rows_are_independent(bench, call, max_rows):
        obstacle = "a row's answer changes with the rows beside it"
    if obstacle:
        bench.settings["share_calls"] = False
        if bench.plan.batch_size > 1:
            bench.notes.append(f"Each request of a batch runs alone, because {obstacle}.")


def _rows_are_independent(bench: Workbench, call: Call, max_rows: int) -> bool:
    first = _rows(call, 1)  # one row is where `squeeze` changes a shape
    sample = _rows(call, max_rows - 1 if max_rows else None)
    random = np.random.default_rng(0)
    made_up = {name: with_array(tensor, _other_values(tensor, random)) for name, tensor in sample.items()}
    for other in (made_up, sample):  # a model may refuse made-up values
        joined = {name: _joined(tensor, other[name]) for name, tensor in first.items()}
        try:
            before, after, together = (bench.run(one) for one in (first, other, joined))
        except SampleFailed:
            continue
        return before.keys() == after.keys() == together.keys() and all(
            _is_joined(together[name], before[name], after[name]) for name in together
        )
    return False


def _rows(call: Call, count: int | None) -> Call:
    return {name: with_array(tensor, tensor.numpy()[:count]) for name, tensor in call.items()}


def _other_values(tensor: Tensor, random: np.random.Generator) -> Array:
    array = tensor.numpy()
    if tensor.datatype in FLOATS:
        return np.asarray(array * 2 + random.uniform(0.5, 1.5, array.shape)).astype(array.dtype)
    # 0 and 1 are valid as ids and as masks.
    return array[::-1] if tensor.datatype == "BYTES" else np.asarray(array != 1).astype(array.dtype)


def _joined(first: Tensor, second: Tensor) -> Tensor:
    return with_array(first, np.concatenate([first.numpy(), second.numpy()]))


def _is_joined(together: Tensor, first: Tensor, second: Tensor) -> bool:
    if first.shape[1:] != second.shape[1:] or together.shape != (first.shape[0] + second.shape[0], *first.shape[1:]):
        return False
    expected, found = _joined(first, second).numpy(), together.numpy()
    if together.datatype not in FLOATS:
        return np.array_equal(expected, found)
    expected, found = expected.astype(np.float64), found.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(found, expected, 0, _TOLERANCES[together.datatype] * scale, equal_nan=True)
