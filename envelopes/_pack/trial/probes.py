"""The calls on which a model is timed and its runtimes are compared: its sample, in other sizes and values."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from envelopes._pack.trial.samples import conforming, sample_calls
from envelopes._pack.trial.workbench import Call, SampleFailed, Workbench
from envelopes._schema.schema import Schema, signatures
from envelopes._tensors.datatypes import FLOATS
from envelopes._tensors.tensor import Tensor, with_array
from envelopes.packed._huggingface.task import Task

# A graph's attention takes memory by the square of the length, which torch's does not. So longer inputs go to torch.
_LONGEST, _LONGEST_OF_SEVERAL_AXES = 2048, 512
_PROSE = "The last ferry of the evening leaves from the second pier, unless the wind turns. Ada met 42 people in Oslo."
_PICTURE_SIZES = ((320, 240), (90, 400), (256, 256))

Axis = tuple[str, int]


def typical_calls(bench: Workbench, schema: Schema) -> list[Call]:
    """The user's samples. Ours for a Hugging Face model are too plain to show a change, and too short to time."""
    example, takes = schema.example, signatures(schema)[0]
    if not isinstance(bench.handler, Task):
        return [example]
    if bench.plan.samples:
        return conforming(sample_calls(bench.plan.samples, takes), takes)
    if "image" in example:
        return [_with_pictures(example, [size]) for size in _PICTURE_SIZES]
    return [_with_texts(bench, example, [words]) for words in (20, 8, 60)]


def varied_calls(bench: Workbench, schema: Schema) -> Iterator[Call]:
    """Alone and in batches, from the shortest input to the longest."""
    example, handler = schema.example, bench.handler
    if not isinstance(handler, Task):
        yield from _varied_tensors(bench, schema)
    elif "image" in example:
        yield from (_with_pictures(example, _PICTURE_SIZES[-count:]) for count in (1, 2, 3))
    else:
        length = getattr(handler, "max_length", 0)
        for counts in ([0], [1], [2], [5], [12, 11], [1, 2, 5, 7, 7], [*range(3, 16)] * 2):
            yield _with_texts(bench, example, counts)
        yield _with_texts(bench, example, [length if length <= _LONGEST else _LONGEST * 2 // 3])
        yield {name: Tensor(name, [""]) for name in example}


def with_rows(call: Call, count: int) -> Call:
    return _resized(call, {(name, 0): count for name in call})


def _with_texts(bench: Workbench, example: Call, word_counts: list[int]) -> Call:
    """The last input gets texts of these lengths."""
    *_, name = example
    is_masked = bench.recipe["kind"] == "fill-mask"
    first = [bench.handler.tokenizer.mask_token] if is_masked else []
    words = _PROSE.split()
    texts = [" ".join(first + [words[(row + at) % len(words)] for at in range(n)]) for row, n in enumerate(word_counts)]
    return {**with_rows(example, len(texts)), name: Tensor(name, texts)}


def _with_pictures(example: Call, sizes: Any) -> Call:
    from PIL import Image

    files = []
    for size in sizes:
        patches = np.random.default_rng(size).integers(0, 256, (12, 12, 3), np.uint8)
        Image.fromarray(patches).resize(size).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    return {"image": Tensor("image", files)}


def _varied_tensors(bench: Workbench, schema: Schema) -> Iterator[Call]:
    example, random = schema.example, np.random.default_rng(0)
    rules = {(rule["input"], rule["axis"]): rule for rule in bench.recipe["axes"]}
    groups: dict[Any, list[Axis]] = {}  # axes that must have one size
    for spec in schema.inputs:
        for axis in (axis for axis, size in enumerate(spec.shape) if size == -1):
            rule = rules.get((spec.name, axis))
            symbol = rule["symbol"] if rule else (axis, example[spec.name].shape[axis])
            groups.setdefault(symbol, []).append((spec.name, axis))
    base = _resized(example, {(name, 0): 2 for axes in groups.values() for name, axis in axes if axis == 0})
    yield from (example, base)
    for scale in (1, -3):
        yield {name: _with_other_values(tensor, scale, random) for name, tensor in base.items()}
    yield _resized(example, {axis: 1 for axes in groups.values() for axis in axes})
    longest = _LONGEST if sum(axes[0][1] > 0 for axes in groups.values()) == 1 else _LONGEST_OF_SEVERAL_AXES
    for axes in groups.values():
        (name, axis), rule = axes[0], rules.get(axes[0], {})
        size = example[name].shape[axis]
        for other in {1, rule.get("min") or 2, 3, size + 1 if axis else 9}:
            yield _resized(base, dict.fromkeys(axes, other))
        other = min(rule.get("max") or 2**62, max(longest, 2 * size)) if axis else 0
        while other > size:  # a checkpoint does not say how much it takes
            with contextlib.suppress(SampleFailed):
                bench.run(call := _resized(base, dict.fromkeys(axes, other)))
                yield call
                break
            other //= 2


def _resized(call: Call, sizes: dict[Axis, int]) -> Call:
    arrays = {name: tensor.numpy() for name, tensor in call.items()}
    for (name, axis), size in sizes.items():
        arrays[name] = arrays[name].take(range(size), axis, mode="wrap")
    return {name: with_array(call[name], array) for name, array in arrays.items()}


def _with_other_values(tensor: Tensor, scale: int, random: np.random.Generator) -> Tensor:
    array = tensor.numpy().copy()
    if tensor.datatype in FLOATS:
        array[...] = scale * (array + random.normal(0, np.abs(array).mean() or 1, array.shape))
    elif array.ndim and scale < 0:  # as padding is
        array[..., (array.shape[-1] + 1) // 2 :] = 0
    return with_array(tensor, array)
