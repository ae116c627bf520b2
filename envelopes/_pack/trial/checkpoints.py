"""Makes a model of a class and a checkpoint, in the form that TorchServe's own loader takes, and tries it."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import re
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from envelopes._pack.errors import PackError
from envelopes._pack.stage import MODEL_CLASS_FILE
from envelopes._pack.trial import torchscript
from envelopes._pack.trial.workbench import Workbench
from envelopes._schema.schema import Schema

_MODEL_CLASS = """import importlib


class Model:  # TorchServe wants a file with one class, which takes no arguments
    def __new__(cls):
        return importlib.import_module({module!r}).{attribute}()
"""
# What torch.compile puts in the names of a module that it wraps, at any depth.
_COMPILED = re.compile(r"(^|(?<=\.))_orig_mod\.")
_MAX_DEPTH = 4
_LISTED = 3

StateDict = Mapping[str, Any]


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


def load_weights(model: torch.nn.Module, path: Path, file: str, key: str | None) -> str:
    """Loads the one set of weights that fits `model` exactly, among those under `key`. Gives that set's key.

    A training script saves its state_dict under a name of its choice, beside an optimizer's. A wrapper, such as
    Lightning's module, puts a prefix before each name. A key is those names and that prefix, joined by dots.
    `file` is the name by which the user knows the checkpoint.
    """
    checkpoint = _read(path, file)
    sets = dict(_state_dicts(checkpoint, ""))
    if not sets:
        raise PackError(
            f"{file} holds no state_dict; if it is a pickled module, which pack never loads, save model.state_dict()"
        )
    candidates = {
        ".".join(filter(None, (place, prefix.rstrip(".")))): _without_prefix(weights, prefix)
        for place, weights in sets.items()
        for prefix in _prefixes(weights, model)
    }
    if key is not None:
        known = ", ".join(filter(None, candidates)) or "one set, which needs no key"
        candidates = {name: one for name, one in candidates.items() if f"{name}.".startswith(f"{key}.")}
        if not candidates:
            raise PackError(f"{file} has no weights under {key!r}; it has {known}")
    misfits = {name: _misfit(model, weights) for name, weights in candidates.items()}
    fitting = [name for name, misfit in misfits.items() if not misfit]
    if not fitting:
        name = max(candidates, key=lambda one: len(candidates[one].keys() & model.state_dict().keys()))
        where = f"{file}:{name}" if name else file
        raise PackError(f"the weights in {where} do not fit {type(model).__name__}(): {misfits[name]}")
    if len(fitting) > 1 and key not in fitting:
        raise PackError(
            f"{file} has {len(fitting)} sets of weights for the model: {', '.join(map(repr, fitting))}; "
            f"name one, as in {file}:{fitting[-1]}"
        )
    chosen = key if key in fitting and key is not None else fitting[0]
    model.load_state_dict(candidates[chosen])
    return chosen


class _Skipped:
    """Stands for an object of any class that torch does not know to be safe, such as a script's arguments."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _SkippedDict:
    """torch fills in only a real dict."""

    def __new__(cls, *arguments: object) -> Any:
        return {}


def _read(path: Path, file: str) -> Any:
    if file.lower().endswith(".safetensors"):
        from safetensors.torch import load_file

        return load_file(path)
    skipping: Any = contextlib.nullcontext()
    # Earlier releases of torch cannot list a file's classes, nor can any release those of the format before 1.6.
    with contextlib.suppress(AttributeError, ValueError):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: Any = [(_SkippedDict if name.lower().endswith("dict") else _Skipped, name) for name in names]
        skipping = torch.serialization.safe_globals(stand_ins)
    try:
        with skipping:
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        # The rest of torch's message is advice on how to load the file unsafely.
        named = re.search(r"GLOBAL ([\w.]+)|WeightsUnpickler error:\s*(.*)", str(error))
        reason = named[named.lastindex or 0].partition(". ")[0] if named else type(error).__name__
        raise PackError(
            f"{file} cannot be read as plain weights ({reason:.200}), and pack runs no code from a checkpoint; "
            "save the weights alone, with torch.save(model.state_dict(), FILE)"
        ) from None


def _state_dicts(value: Any, place: str, depth: int = 0) -> Iterator[tuple[str, StateDict]]:
    if isinstance(value, Mapping) and any(isinstance(one, torch.Tensor) for one in value.values()):
        if all(isinstance(name, str) for name in value):
            yield place, value
    children = value.items() if isinstance(value, Mapping) else enumerate(value) if type(value) in (list, tuple) else ()
    for name, child in children if depth < _MAX_DEPTH else ():
        yield from _state_dicts(child, f"{place}.{name}" if place else str(name), depth + 1)


def _prefixes(weights: StateDict, model: torch.nn.Module) -> list[str]:
    """Those under which the model's first weight is found; no prefix, if it is found nowhere."""
    own = list(model.state_dict())
    names = {_COMPILED.sub("", name) for name in weights}
    found = [name.removesuffix(own[0]) for name in sorted(names) if own and f".{name}".endswith(f".{own[0]}")]
    return found or [""]


def _without_prefix(weights: StateDict, prefix: str) -> StateDict:
    if not prefix and not any(map(_COMPILED.search, weights)):
        return weights  # with the versions of its layers, which torch keeps in an attribute
    plain = {_COMPILED.sub("", name): value for name, value in weights.items()}
    return {name.removeprefix(prefix): value for name, value in plain.items() if name.startswith(prefix)}


def _misfit(model: torch.nn.Module, weights: StateDict) -> str:
    try:
        missing, unexpected = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        return " ".join(str(error).splitlines()[1:2] or [str(error)]).strip()
    parts = [
        f"{label} {', '.join(names[:_LISTED])}" + (f" and {len(names) - _LISTED} more" if names[_LISTED:] else "")
        for label, names in (("they lack", missing), ("the model has no", unexpected))
        if names
    ]
    return "; ".join(parts)
