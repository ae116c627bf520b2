"""Makes a model of a class and a checkpoint, in the form that TorchServe's own loader takes, and tries it."""

from __future__ import annotations

import importlib
import inspect
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from envelopes._pack.errors import PackError
from envelopes._pack.stage import MODEL_CLASS_FILE
from envelopes._pack.trial import torchscript
from envelopes._pack.trial.weights import load_weights
from envelopes._pack.trial.workbench import Workbench
from envelopes._schema.schema import Schema

_MODEL_CLASS = """import importlib


class Model:  # TorchServe wants a file with one class, which takes no arguments
    def __new__(cls):
        return importlib.import_module({module!r}).{attribute}()
"""


def try_out(bench: Workbench) -> Schema:
    model = built_model(bench)
    unwrap_weights(bench, model)
    arguments, own_float = list(_arguments(model.forward)), torchscript.float_datatype(model)
    del model  # the handler loads the weights again
    return torchscript.try_forward(bench, arguments, own_float, "A checkpoint")


def write_model_class(bench: Workbench) -> Any:
    """Gives the user's class or function. It is written down for the loader if the manifest names no file of theirs."""
    described = bench.plan.details["model_class"]
    module = importlib.import_module(described["module"])
    attribute = described["attribute"] or _only_model(module)
    if not hasattr(module, attribute):
        raise PackError(f"{_file_name(module)} defines no {attribute}")
    if described["file"] == MODEL_CLASS_FILE:
        bench.write(MODEL_CLASS_FILE, _MODEL_CLASS.format(module=module.__name__, attribute=attribute).encode())
    return getattr(module, attribute)


def built_model(bench: Workbench) -> torch.nn.Module:
    build = write_model_class(bench)
    if needed := _needed_arguments(build):
        raise PackError(
            f"{build.__name__} needs the arguments {', '.join(needed)}; write a function that returns the model, "
            "and give --model-file FILE.py:FUNCTION"
        )
    model = build()
    if not isinstance(model, torch.nn.Module):
        raise PackError(f"--model-file must give a torch.nn.Module, not a {type(model).__name__}")
    return model


def unwrap_weights(bench: Workbench, model: torch.nn.Module) -> None:
    """Leaves the bare state_dict in the checkpoint's place, so no server ever reads the rest of it."""
    details = bench.plan.details
    key = load_weights(model, Path(details["file"]), details["label"], details["key"])
    torch.save(model.state_dict(), details["file"])
    if key:
        bench.notes.append(f"The archive holds the checkpoint's weights under {key!r}, and nothing else of it.")


def _only_model(module: Any) -> str:
    """Layers stand beside the model in most files, but they nearly always take arguments."""
    classes = {
        name: one
        for name, one in inspect.getmembers(module, inspect.isclass)
        if one.__module__ == module.__name__ and one.__name__ == name and issubclass(one, torch.nn.Module)
    }
    names = [name for name, one in classes.items() if not _needed_arguments(one)] or list(classes)
    if len(names) != 1:
        file = _file_name(module)
        found = f"the models {', '.join(names)}" if names else "no subclass of torch.nn.Module"
        raise PackError(f"{file} defines {found}; name a class or a function that builds the model, as in {file}:NAME")
    return names[0]


def _file_name(module: Any) -> str:
    return f"{module.__name__.rpartition('.')[2]}.py"


def _needed_arguments(build: Any) -> list[str]:
    parameters = inspect.signature(build).parameters.values()
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    return [one.name for one in named if one.default is one.empty]


def _arguments(forward: Any) -> Iterator[torchscript.Argument]:
    """In TorchScript's types. One with no usable annotation is of its default's type, or else a tensor."""
    try:
        hints = typing.get_type_hints(forward)
    except (NameError, TypeError):
        hints = {}
    for one in inspect.signature(forward).parameters.values():
        if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
            plain = type(one.default) if type(one.default) in (bool, int, float, str) else torch.Tensor
            yield torchscript.Argument(
                one.name, _script_type(hints.get(one.name, plain)), is_optional=one.default is not one.empty
            )


def _script_type(annotation: Any) -> Any:
    to_type: Any = torch.jit.annotations.try_ann_to_type
    try:
        return to_type(annotation, None) or to_type(torch.Tensor, None)
    except Exception:  # it raises errors of many kinds for what TorchScript cannot express
        return to_type(torch.Tensor, None)
