"""Keeps requests apart unless the model is seen to treat the rows of a call independently.

A worker joins requests on axis 0 and cuts the outputs up again. From one call it cannot tell a row for each caller
from an axis that has that length by chance, as a filter's or a list of labels may, nor see that rows affect each other.
So the sample runs in parts of several sizes and with other values, alone and joined, and all must agree.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import numpy as np

from envelopes._pack.trial.workbench import Call, SampleFailed, Workbench
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.datatypes import FLOATS, Array, bytes_array
from envelopes._tensors.results import json_tensor
from envelopes._tensors.tensor import Tensor, holds_json, with_array

# Relative to an output's largest value. A batched kernel sums in another order.
_TOLERANCES = {"FP16": 2e-2, "BF16": 5e-2, "FP32": 1e-4, "FP64": 1e-7}
FRACTION = re.compile(rb"(-?\d+(?:\.\d+)?[eE][-+]?\d+|-?\d+\.\d+)")
_MOST_ROWS = 8  # of a sample, to keep the check of a slow model short
_MOST_PLACES = 16
_DEPENDS = "a row's answer changes with the rows beside it"
_VARIES = "the same input does not get the same answer twice, so pack cannot check it in company"
_FAILS = "the model failed on parts of its sample, or on several together"

Run = Callable[[Call], Call]


def decide(bench: Workbench, specs: Sequence[TensorSpec], call: Call, obstacle: str = "", max_rows: int = 0) -> None:
    """For a model that takes tensors. It decides at any batch size, since a server can set another."""
    fixed = [spec.name for spec in specs if spec.shape[:1] != (-1,)]
    if fixed:
        _keep_apart(bench, f"axis 0 of {fixed[0]!r} is not variable", is_evident=True)
    elif not all(tensor.shape for tensor in call.values()):
        _keep_apart(bench, "an input has no axes", is_evident=True)
    elif obstacle := obstacle or _obstacle_to_joining(bench.run, call, max_rows):
        _keep_apart(bench, obstacle)
    elif bench.recipe and bench.recipe["kind"] != "table" and _heeds_extremes(bench.run, call):
        _keep_apart(bench, _DEPENDS)
    else:
        bench.amend_recipe(independent_rows=True)


def decide_for_rows(bench: Workbench, call: Call) -> None:
    """For a handler that takes TorchServe's rows. The worker puts those in one call without joining any tensor."""
    for other in _others(call):
        try:
            alone = [bench.run(call), bench.run(other)]
        except SampleFailed:
            continue
        try:
            is_same = all(map(_same_outputs, bench.run_batch([call, other]), alone))
        except SampleFailed:
            is_same = False
        if not is_same:
            _keep_apart(bench, _DEPENDS if _same_outputs(bench.run(call), alone[0]) else _VARIES)
            return


def _keep_apart(bench: Workbench, obstacle: str, is_evident: bool = False) -> None:
    """What is evident from the schema is worth a note only to a user who asked for batches."""
    if "share_calls" in (bench.plan.config.get("envelope") or {}):
        if bench.user_settings.share_calls and not is_evident:
            bench.notes.append(f"Requests share calls as your envelope.share_calls says, although {obstacle}.")
        return
    bench.settings["share_calls"] = False
    if bench.plan.config.get("batchSize", 1 if is_evident else None) != 1:
        bench.notes.append(f"Each request of a batch runs alone, because {obstacle}.")


def _obstacle_to_joining(run: Run, call: Call, max_rows: int) -> str:
    first = _rows(call, 1)  # one row is where `squeeze` changes a shape
    sample = _rows(call, min(max_rows - 1, _MOST_ROWS) if max_rows else _MOST_ROWS)
    try:
        alone = run(first)
    except SampleFailed:
        return _FAILS
    obstacle = _FAILS
    for other in _others(sample):
        joined = {name: _joined(tensor, other[name]) for name, tensor in first.items()}
        try:
            before, after, together = answers = _lists_as_rows([alone, run(other), run(joined)])
        except SampleFailed:  # a model may refuse made-up values
            continue
        for asked, answer in zip((first, other, joined), answers):
            rows = next(iter(asked.values())).shape[:1]
            for name, tensor in answer.items():
                if tensor.shape[:1] != rows:
                    return f"{name!r} does not have one row for each row of the input"
        if not (_same_layout(before, after) and _same_outputs(together, _joined_outputs(before, after))):
            return _DEPENDS if _same_outputs(run(first), alone) else _VARIES
        obstacle = ""
    return obstacle


def is_same_among(run: Run, first: Call, count: int) -> bool:
    """Whether a call of one row keeps its answer as the first of `count`."""
    copies = {name: with_array(one, one.numpy().repeat(count - 1, 0)) for name, one in first.items()}
    try:
        return _is_same_before(run, first, copies)
    except SampleFailed:
        return False


def _heeds_extremes(run: Run, call: Call) -> bool:
    """A model may branch on the largest value of its whole input. And a NaN spreads to whatever is made of it."""
    first = _rows(call, 1)
    for (name, tensor), value in itertools.product(first.items(), (1e9, -1e9, 0, np.nan)):
        if tensor.datatype not in FLOATS and (value is np.nan or "INT" not in tensor.datatype):
            continue
        # The model may refuse such a value in one place, such as a column of ids, and take it in the others.
        for places in (..., *range(0, tensor.size, tensor.size // _MOST_PLACES + 1)):
            array = tensor.numpy().copy()
            with contextlib.suppress(SampleFailed), np.errstate(all="ignore"):
                array.flat[places] = np.array(value).astype(array.dtype)
                if not _is_same_before(run, first, {**first, name: with_array(tensor, array)}):
                    return True
                if places is ...:
                    break
    return False


def _is_same_before(run: Run, first: Call, others: Call) -> bool:
    joined = {name: _joined(tensor, others[name]) for name, tensor in first.items()}
    together, alone = _lists_as_rows([run(joined), run(first)])
    return _same_outputs(_rows(together, 1), alone)


def _lists_as_rows(answers: Sequence[Call]) -> list[Call]:
    """A list of dicts, or of lists of unequal lengths, is sent as one JSON text. A worker cuts it before that."""
    changed = [dict(answer) for answer in answers]
    for name in {name for answer in answers for name, tensor in answer.items() if _json_list(tensor) is not None}:
        for answer in changed:
            if name in answer:
                listed = _json_list(answer[name])
                rows = answer[name].numpy().tolist() if listed is None else listed
                answer[name] = json_tensor(name, rows, (len(rows),))
    return [*changed]


def _json_list(tensor: Tensor) -> list[Any] | None:
    value = json.loads(tensor.numpy().item()) if holds_json(tensor) and tensor.size == 1 else None
    return value if isinstance(value, list) else None


def _others(sample: Call) -> Iterator[Call]:
    """The sample itself, and calls like it with larger and with smaller values, which pass other thresholds."""
    yield sample
    random = np.random.default_rng(0)
    for scale in (20, -2):
        yield {name: with_array(tensor, _other_values(tensor, scale, random)) for name, tensor in sample.items()}


def _other_values(tensor: Tensor, scale: int, random: np.random.Generator) -> Array:
    array = tensor.numpy()
    if tensor.datatype in FLOATS:
        return np.asarray((array.astype("f8") + random.uniform(0.5, 1.5, array.shape)) * scale).astype(array.dtype)
    if tensor.datatype == "BYTES":  # a text of another length shows what padding does
        texts = [b" ".join([text] * 3) if scale > 0 else text.partition(b" ")[0] for text in array.flat]
        return bytes_array(texts, array.shape)
    # 0 and 1 are valid as ids and as masks.
    return np.asarray(array + (array.dtype != bool) if scale > 0 else array != 1).astype(array.dtype)


def _rows(call: Call, count: int) -> Call:
    return {name: with_array(tensor, tensor.numpy()[:count]) for name, tensor in call.items()}


def _joined(first: Tensor, second: Tensor) -> Tensor:
    return with_array(first, np.concatenate([first.numpy(), second.numpy()]))


def _joined_outputs(first: Call, second: Call) -> Call:
    return {name: _joined(tensor, second[name]) for name, tensor in first.items()}


def _same_layout(first: Call, second: Call) -> bool:
    one, other = ({name: (t.datatype, t.shape[1:]) for name, t in call.items()} for call in (first, second))
    return one == other


def _same_outputs(found: Call, expected: Call) -> bool:
    return _same_layout(found, expected) and all(_same_values(found[name], one) for name, one in expected.items())


def _same_values(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    if found.datatype == "BYTES":
        return all(map(_same_text, found.numpy().flat, expected.numpy().flat))
    if found.datatype not in FLOATS:
        return np.array_equal(found.numpy(), expected.numpy())
    values = expected.numpy().astype(np.float64)
    # Python's floats arrive as FP64, whatever precision the model worked in.
    is_widened = found.datatype == "FP64" and np.array_equal(values, values.astype(np.float32), equal_nan=True)
    return _is_close(found.numpy().astype(np.float64), values, _TOLERANCES["FP32" if is_widened else found.datatype])


def _same_text(found: bytes, expected: bytes) -> bool:
    """A JSON result, such as a classifier's scores, may differ in the last digits of its numbers."""
    if found == expected:
        return True
    ours, theirs = FRACTION.split(found), FRACTION.split(expected)
    if ours[::2] != theirs[::2]:
        return False
    return _is_close(np.array(ours[1::2]).astype(float), np.array(theirs[1::2]).astype(float), _TOLERANCES["FP32"])


def _is_close(found: Array, expected: Array, tolerance: float) -> bool:
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(found, expected, 0, tolerance * scale, equal_nan=True)
