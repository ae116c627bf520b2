"""The `pt2` section of a model-config.yaml, which asks for `torch.compile`.

TorchServe's BaseHandler passes over a backend that it does not know, and torch compiles at the first call. So there a
model is ready, and then runs uncompiled or fails every request. Here both stop the load.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from envelopes._tensors.errors import ConfigError, quote

_NO_TOOLS = ("InvalidCxxCompiler", "CppCompileError", "TritonMissing")


def compile_options(config: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """The arguments for `torch.compile`, in any of the forms that TorchServe reads. None if it is not asked for."""
    section = (config or {}).get("pt2")
    if isinstance(section, str):
        return {"backend": section}
    if section is None:
        return None
    if not isinstance(section, Mapping):
        raise ConfigError(f"pt2 must be a section, as in pt2: {{compile: {{enable: true}}}}, not {quote(section)}")
    if "compile" not in section:
        return None if "export" in section else dict(section)
    options = dict(section["compile"]) if isinstance(section["compile"], Mapping) else {}
    if type(options.get("enable")) is not bool:
        raise ConfigError("pt2.compile needs enable: true, or enable: false")
    if others := section.keys() - {"compile", "export"}:
        raise ConfigError(f"pt2 does not read {quote(sorted(others))} beside compile; indent them under it")
    return options if options.pop("enable") else None


def compile_in_place(model: torch.nn.Module, options: Mapping[str, Any]) -> None:
    """The model keeps its class, which transformers' pipelines and `generate` go by."""
    try:
        model.compile(**options)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"torch.compile does not take the pt2 settings {quote(dict(options))}: {error}") from None


def check_compiler(handler: Any) -> None:
    """Compiles one sum as the handler's own model would be compiled, to see that this machine has the tools."""
    for model in getattr(handler, "__dict__", {}).values():
        if isinstance(model, torch._dynamo.OptimizedModule):
            try:
                model.dynamo_ctx(lambda x: x + x)(torch.ones(2, device=next(model.parameters(), torch.ones(0)).device))
            except Exception as error:  # any other may come of a backend that takes only whole models
                if any(name in f"{error!r} {error}" for name in _NO_TOOLS):
                    raise ConfigError(f"torch.compile cannot work here; install a C++ compiler: {error}") from None
            return
