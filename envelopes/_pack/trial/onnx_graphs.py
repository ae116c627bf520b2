"""Reads names, datatypes and dynamic axes off an ONNX model, and tries it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from envelopes._pack.errors import PackError
from envelopes._pack.trial import sharing
from envelopes._pack.trial.samples import conforming, sample_calls, wire_format
from envelopes._pack.trial.workbench import Call, SampleFailed, Workbench
from envelopes._schema.made_up import made_up_tensor
from envelopes._schema.schema import Schema, assemble
from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.datatypes import DTYPES
from envelopes.packed._graph import Graph

_DATATYPES = {
    **{f"tensor({datatype.lower()})": datatype for datatype in DTYPES if "INT" in datatype or datatype == "BOOL"},
    **{"tensor(float16)": "FP16", "tensor(float)": "FP32", "tensor(double)": "FP64", "tensor(string)": "BYTES"},
}
_MADE_UP_SIZES = (2, 32, 224)  # of a variable axis after the first; a convolution needs more than a text does


def try_out(bench: Workbench) -> Schema:
    session = Graph(bench.folder, bench.plan.details).session
    specs = tuple(map(_input_spec, session.get_inputs()))
    optional = tuple(_input_spec(one) for one in session.get_overridable_initializers() if one.type in _DATATYPES)
    declared = {output.name: _shape(output) for output in session.get_outputs()}
    del session  # the handler loads the weights again
    if not specs:
        raise PackError("the graph takes no inputs, so a request could give it nothing")

    takes = Signature(specs, wire_format(bench.plan.samples, specs), optional=optional)
    calls = sample_calls(bench.plan.samples, takes)
    if calls:
        takes = replace(takes, specs=tuple(_with_rank(spec, calls[0]) for spec in specs))
    bench.load_packed({"kind": "onnx"})
    calls = conforming(calls, takes) or [_made_up_call(bench, takes)]
    answers = [bench.run(call) for call in calls]
    gives = tuple(_output_spec(name, declared[name], answers) for name in answers[0])
    sharing.decide(bench, (*takes.specs, *gives), calls[0])
    return assemble(takes, Signature(gives), calls[0])


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) and size >= 0 else -1 for size in value.shape or ())


def _input_spec(value: Any) -> TensorSpec:
    if value.type not in _DATATYPES:
        raise PackError(f"input {value.name!r} is a {value.type}, which pack cannot feed; give --handler to do that")
    return TensorSpec(value.name, _DATATYPES[value.type], _shape(value))


def _with_rank(spec: TensorSpec, call: Call) -> TensorSpec:
    """onnxruntime reports an input of unknown rank as a scalar."""
    if spec.shape or spec.name not in call or call[spec.name].shape in ((), (1,)):
        return spec
    return TensorSpec(spec.name, spec.datatype, (-1,) * len(call[spec.name].shape))


def _output_spec(name: str, declared: tuple[int, ...], answers: Sequence[Call]) -> TensorSpec:
    """A graph need not declare an output's shape, and nothing holds it to one that it declares."""
    tensor = answers[0][name]
    spec = TensorSpec(name, tensor.datatype, declared)
    if all(spec.fits(answer[name].shape) for answer in answers):
        return spec
    return TensorSpec(name, tensor.datatype, (-1,) * len(tensor.shape))


def _made_up_call(bench: Workbench, takes: Signature) -> Call:
    for size in _MADE_UP_SIZES:
        call = {spec.name: made_up_tensor(spec, takes, size) for spec in takes.specs}
        try:
            bench.run(call)
        except SampleFailed as error:
            failure = error
        else:
            return call
    raise PackError(f"{failure}; that sample was made up, so give a real one with --sample-input")
