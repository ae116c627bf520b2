"""Puts a user's handler, or one of TorchServe's, behind an envelope, and tries it."""

from __future__ import annotations

import importlib
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from envelopes._client.input_files import is_own_json, read_inputs
from envelopes._codecs.json_tensors import LONE_INPUT
from envelopes._core.messages import JSON_HEADERS, Message
from envelopes._core.tensor import holds_json
from envelopes._packing.errors import PackError
from envelopes._packing.trial.samples import columns_of, conforming, observed, sample_calls, wire_format
from envelopes._packing.trial.workbench import Call, SampleFailed, Workbench
from envelopes._schema.schema import Schema, assemble, signatures
from envelopes._schema.signature import Signature
from envelopes._schema.translator import import_translator
from envelopes._worker.tensor_handler import TensorHandler

_WRAPPER = """import importlib

import envelopes

try:
    module = importlib.import_module({module!r})
except ImportError as error:  # which TorchServe would report as a missing default handler
    raise RuntimeError(f"the handler cannot be imported: {{error}}") from error

handle = envelopes.wrap(module.{attribute})
"""


def try_out(bench: Workbench) -> Schema:
    name, files = bench.plan.details["module"], bench.plan.samples
    module = importlib.import_module(name)
    if "." not in name and not Path(module.__file__ or "/").is_relative_to(bench.folder):
        raise PackError(f"{name}.py has the name of one of Python's own modules; rename it")
    attribute = _entry_point(module, bench.plan.details["attribute"])
    entry = getattr(module, attribute)
    bench.load(_WRAPPER.format(module=name, attribute=attribute))
    declared = bench.declared_schema()
    takes, gives = signatures(declared)
    _keep_translators(bench, takes, gives)

    is_tensor_handler = isinstance(entry, type) and issubclass(entry, TensorHandler)
    if not is_tensor_handler and not takes.specs and files and all(is_own_json(file, takes) for file in files):
        for file in files:  # the handler reads such a body itself, and no schema describes it
            bench.send(Message(file.body, {**JSON_HEADERS, "url_path": ""}))
        return declared
    if not takes.specs and len(files) == 1:
        takes = columns_of(files[0])
    calls = conforming(sample_calls(files, takes), takes) or _own_example(entry, declared)
    if not calls:
        return declared
    parameters = read_inputs(files, takes).parameters
    answers = [_answer(bench, call, parameters) for call in calls]
    if not takes.specs:
        specs = observed(calls, batched=calls[0])
        takes = Signature(
            specs, wire_format(files, specs), "document" if all(map(holds_json, calls[0].values())) else None
        )
    return assemble(takes, gives if gives.specs else Signature(observed(answers, batched=answers[0])), calls[0])


def _entry_point(module: ModuleType, wanted: str | None) -> str:
    """As TorchServe picks it, except that classes with no `handle`, and base classes, may stand beside it."""
    file = Path(module.__file__ or "").name
    if wanted and not hasattr(module, wanted):
        raise PackError(f"{file} defines no {wanted}")
    if wanted or hasattr(module, "handle"):
        return wanted or "handle"
    classes = {
        name: one
        for name, one in inspect.getmembers(module, inspect.isclass)
        if one.__module__ == module.__name__ and one.__name__ == name and hasattr(one, "handle")
    }
    leaves = [name for name, one in classes.items() if not any(one in other.__mro__[1:] for other in classes.values())]
    if not leaves:
        raise PackError(f"{file} has no handler; define a subclass of envelopes.TensorHandler, or a handle function")
    if len(leaves) > 1:
        raise PackError(f"{file} has the handlers {', '.join(leaves)}; name one, as in {file}:{leaves[0]}")
    return leaves[0]


def _own_example(entry: Any, declared: Schema) -> list[Call]:
    """A worker leaves a large example out of the schema that it reports."""
    own = getattr(entry, "schema", None)
    example = own.example if isinstance(own, Schema) and own.inputs == declared.inputs else declared.example
    return [example] if example else []


def _answer(bench: Workbench, call: Call, parameters: dict[str, Any]) -> Call:
    try:
        return bench.run(call, parameters)
    except SampleFailed as failure:
        if list(call) == [LONE_INPUT] and isinstance(failure.cause, KeyError) and failure.cause.args:
            raise PackError(f"{failure}; name the input, as in --sample-input {failure.cause.args[0]}=FILE") from None
        raise


def _keep_translators(bench: Workbench, *directions: Signature) -> None:
    """Copies the source of a translator that is neither in the archive yet nor part of an installed package."""
    for path in filter(None, (direction.translator_path for direction in directions)):
        try:
            import_translator(path)
        except (AttributeError, TypeError):
            raise PackError(f"the translator {path} must be a top-level class that takes no arguments") from None
        top = sys.modules[path.partition(":")[0].partition(".")[0]]
        home = Path(next(iter(getattr(top, "__path__", ())), None) or top.__file__ or "")
        if not home.is_relative_to(bench.folder) and not {"site-packages", "dist-packages"} & {*home.parts}:
            for source in home.rglob("*.py") if home.is_dir() else [home]:
                bench.write(str(source.relative_to(home.parent)), source.read_bytes())
