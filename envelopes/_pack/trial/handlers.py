"""Puts a user's handler, or one of TorchServe's, behind an envelope, and tries it."""

from __future__ import annotations

import importlib
import inspect
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from envelopes._client.input_files import is_own_json, read_inputs
from envelopes._pack import handler_file
from envelopes._pack.errors import PackError
from envelopes._pack.stage import MODEL_CLASS_FILE
from envelopes._pack.trial import checkpoints, sharing, tables
from envelopes._pack.trial.samples import cells_of, conforming, observed, sample_calls, wire_format
from envelopes._pack.trial.workbench import Call, SampleFailed, Workbench
from envelopes._protocols.json_tensors import LONE_INPUT
from envelopes._protocols.streams import EVENT_STREAM
from envelopes._schema.schema import ARCHIVE_FILE, Schema, assemble, signatures
from envelopes._schema.signature import Signature
from envelopes._schema.translator import import_translator
from envelopes._tensors.errors import RequestError
from envelopes._tensors.messages import JSON_HEADERS, Message
from envelopes._tensors.tensor import holds_json
from envelopes._worker.compiling import compile_in_place, compile_options
from envelopes._worker.tensor_handler import TensorHandler


def try_out(bench: Workbench) -> Schema:
    not_a_table = _write_columns(bench)
    entry = _load(bench)
    files, declared = bench.plan.samples, bench.declared_schema()
    takes, gives = signatures(declared)
    if not_a_table and not takes.specs:
        raise not_a_table
    _keep_translators(bench, takes, gives)

    is_tensor_handler = isinstance(entry, TensorHandler) or (
        isinstance(entry, type) and issubclass(entry, TensorHandler)
    )
    if not is_tensor_handler and not takes.specs and files and all(is_own_json(file, takes) for file in files):
        for file in files:  # the handler reads such a body itself, and no schema describes it
            bench.send([Message(file.body, {**JSON_HEADERS, "url_path": ""})])
        return declared
    calls = conforming(sample_calls(files, takes), takes) or _own_example(entry, declared)
    if not calls:
        return declared
    bench.parameters = read_inputs(files, takes).parameters
    answered = [_answers(bench, call) for call in calls]
    answers, streams = [one for pieces, _ in answered for one in pieces], any(flag for _, flag in answered)
    if not takes.specs:
        specs = observed(calls, batched=calls[0])
        kind = "document" if all(map(holds_json, calls[0].values())) else takes.sample_kind
        takes = Signature(specs, wire_format(files, specs), kind)
    if not gives.specs:
        gives = Signature(observed(answers, batched=answers[0]))
    # Each further call would be a step of a sequence, and a stream is never shared.
    if (
        answers[0]
        and not streams
        and bench.user_settings.share_calls is not False
        and not bench.plan.config.get("sequenceBatching")
    ):
        if is_tensor_handler:
            sharing.decide(bench, (*takes.specs, *gives.specs), calls[0])
        else:
            sharing.decide_for_rows(bench, calls[0])
    return assemble(takes, gives, calls[0])


def _write_columns(bench: Workbench) -> RequestError | None:
    """A sample table is the schema from the start, since that decides how the handler gets it. A declared one wins."""
    try:
        if len(bench.plan.samples) == 1 and (cells := cells_of(bench.plan.samples[0])):
            takes = tables.handlers_columns(bench, cells)
            bench.write(ARCHIVE_FILE, assemble(takes, Signature(), {}).to_json())
    except RequestError as error:
        return error
    return None


def _load(bench: Workbench) -> Any:
    """Gives the handler's class, instance or function."""
    if (options := compile_options(bench.plan.config)) is not None:  # BaseHandler would pass over a mistake in them
        compile_in_place(torch.nn.Identity(), options)
    details = bench.plan.details
    name = details["handler"]["module"]
    module = importlib.import_module(name)
    attribute = _entry_point(module, details["handler"]["attribute"])
    if details.get("unwraps"):
        checkpoints.unwrap_weights(bench, checkpoints.built_model(bench))
    elif details.get("model_class", {}).get("file") == MODEL_CLASS_FILE:
        checkpoints.write_model_class(bench)
    source = handler_file.for_handler(name, attribute)
    try:
        bench.load(source)
    except Exception as error:
        # TorchServe's loader takes only a bare state_dict, and now the handler is known to use that loader.
        functions = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        if details.get("unwraps", True) or _torchserves_loader() not in functions:
            raise
    else:
        return getattr(module, attribute)
    checkpoints.unwrap_weights(bench, checkpoints.built_model(bench))
    bench.load(source)
    return getattr(module, attribute)


def _torchserves_loader() -> Any:
    base_handler = sys.modules.get("ts.torch_handler.base_handler")
    return base_handler and base_handler.BaseHandler._load_pickled_model.__code__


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


def _answers(bench: Workbench, call: Call) -> tuple[Sequence[Call], bool]:
    """The outputs, or the pieces of a stream; and whether it was one."""
    try:
        return [bench.run(call)], False
    except SampleFailed as failure:
        cause = failure.__cause__
        if cause is None and EVENT_STREAM in str(failure):  # the worker's advice to a caller that took no stream
            return bench.run_streamed(call) or [{}], True
        if list(call) == [LONE_INPUT] and isinstance(cause, KeyError) and cause.args:
            raise PackError(f"{failure}; name the input, as in --sample-input {cause.args[0]}=FILE") from None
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
