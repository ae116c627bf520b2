"""What an embedder does around its transformer, as the files that sentence-transformers saves beside it say.

Whatever those files ask for and is not done here is refused by name, since leaving it out would give other embeddings.
A bare encoder has none of the files, and gets the mean of its tokens, as it does in that library.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from envelopes._tensors.errors import ConfigError
from envelopes.packed._huggingface.pooling import POOLINGS

_POOLING_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TEXT_ONLY = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
# Settings that are supported only when they are empty, or have this value.
_TRANSFORMER_DEFAULTS = {
    "transformer_task": "feature-extraction",
    "modality_config": _TEXT_ONLY,
    **dict.fromkeys(("processing_kwargs", "config_kwargs", "config_args", "query_expansion")),
}
_LATER_STEP_DEFAULTS = {
    **dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding"),
    "use_residual": False,
}


class Step(NamedTuple):
    kind: str  # the name of its class in sentence-transformers, such as Dense
    folder: Path
    settings: dict[str, Any]


class Embedding(NamedTuple):
    pooling: list[str]  # keys of `POOLINGS`, whose results are joined in this order
    later_steps: list[Step]  # each a Dense or a Normalize
    max_length: int | None
    lower_case: bool
    default_prompt: str
    pools_the_prompt: bool = True
    truncate_dim: int | None = None


def read_embedding(folder: Path) -> Embedding:
    steps = [_step(folder, module) for module in read_settings(folder / "modules.json", list)]
    if not steps:
        return Embedding(["mean"], [], None, False, "")
    kinds = [step.kind for step in steps]
    if kinds[:2] != ["Transformer", "Pooling"] or not {*kinds[2:]} <= {"Dense", "Normalize"}:
        raise _unsupported(f"steps {', '.join(kinds)}")
    # Early releases named this file after the architecture.
    files = [folder / "sentence_bert_config.json", *sorted(folder.glob("sentence_*_config.json"))]
    transformer: dict[str, Any] = next(filter(None, map(read_settings, files)), {})
    _check_defaults(transformer, _TRANSFORMER_DEFAULTS)
    for step in steps[2:]:
        _check_defaults(step.settings, _LATER_STEP_DEFAULTS)
    general = read_settings(folder / "config_sentence_transformers.json")
    tokenizer = transformer.get("processor_kwargs") or transformer.get("tokenizer_args") or {}
    return Embedding(
        pooling=_pooling_modes(steps[1].settings),
        later_steps=steps[2:],
        max_length=tokenizer.get("model_max_length") or transformer.get("max_seq_length"),
        lower_case=bool(transformer.get("do_lower_case")),
        default_prompt=read_prompts(folder).get(general.get("default_prompt_name"), ""),
        pools_the_prompt=steps[1].settings.get("include_prompt", True),
        truncate_dim=general.get("truncate_dim"),
    )


def check_cross_encoder(folder: Path) -> None:
    """A reranker is served as its transformer alone, on the texts as they come."""
    kinds = [_step(folder, module).kind for module in read_settings(folder / "modules.json", list)]
    if kinds[1:]:
        raise _unsupported(f"steps {', '.join(kinds)}")
    _check_defaults(read_settings(folder / "config_sentence_transformers.json"), {"default_prompt_name": None})
    _check_defaults(read_settings(folder / "sentence_bert_config.json"), {"processing_kwargs": None})


def read_prompts(folder: Path) -> dict[str, str]:
    """The library gives every model the names query and document, with no text unless the model has one."""
    saved = read_settings(folder / "config_sentence_transformers.json").get("prompts") or {}
    return {"query": "", "document": "", **{name: text or "" for name, text in saved.items()}}


def read_settings(path: Path, kind: type = dict) -> Any:
    """A file that is absent holds no settings."""
    if not path.exists():
        return kind()
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise ConfigError(f"{path} is not JSON: {error}") from None
    if not isinstance(document, kind):
        raise ConfigError(f"{path} is not what save_pretrained writes")
    return document


def _step(folder: Path, module: dict[str, str]) -> Step:
    own_folder = folder / module["path"]
    return Step(module["type"].rpartition(".")[2], own_folder, read_settings(own_folder / "config.json"))


def _pooling_modes(settings: dict[str, Any]) -> list[str]:
    modes = settings.get("pooling_mode") or [mode for name, mode in _POOLING_SWITCHES.items() if settings.get(name)]
    modes = [modes] if isinstance(modes, str) else list(modes)
    if not modes or not {*modes} <= POOLINGS.keys():
        raise _unsupported(f"pooling {modes}")
    return modes


def _check_defaults(settings: dict[str, Any], defaults: dict[str, Any]) -> None:
    for name, default in defaults.items():
        if settings.get(name) and settings[name] != default:
            raise _unsupported(f"setting {name}")


def _unsupported(what: str) -> ConfigError:
    return ConfigError(
        f"pack has no handler for the sentence-transformers {what}; "
        "serve it with a handler of your own, given with --handler"
    )
