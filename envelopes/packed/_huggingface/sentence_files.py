"""What sentence-transformers does around a transformer, as the files that it saves beside one say.

A model with none of the files gets that library's defaults: any chat template, and the mean of its tokens.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from envelopes._tensors.errors import ConfigError
from envelopes.packed._huggingface.saved import ANY, Known, Saved, no_handler_for, read_json

EMBEDDER, CROSS_ENCODER = "SentenceTransformer", "CrossEncoder"
POOLING_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def _any(names: str) -> Known:
    return dict.fromkeys(names.split(), ANY)


_GENERAL = _any(
    "__version__ requirements model_type prompts default_prompt_name similarity_fn_name truncate_dim activation_fn "
    "keep_in_fp32_modules"
)
_TRANSFORMER = _any(
    "max_seq_length do_lower_case modality_config unpad_inputs "
    "model_args model_kwargs tokenizer_args processor_kwargs config_args config_kwargs"
)
# The library drops a saved trust_remote_code. The model's other arguments choose only how it computes.
_MODEL_ARGUMENTS = _any("trust_remote_code dtype torch_dtype attn_implementation add_pooling_layer")
_TOKENIZER_ARGUMENTS = _any(
    "trust_remote_code model_max_length padding_side truncation_side use_fast legacy add_bos_token add_eos_token "
    "add_prefix_space do_lower_case strip_accents tokenize_chinese_chars split_special_tokens fix_mistral_regex "
    "clean_up_tokenization_spaces bos_token eos_token pad_token"
)
_ON_THE_EMBEDDING = dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))
_STEPS: dict[str, Known] = {
    "Pooling": {
        **_any("embedding_dimension word_embedding_dimension pooling_mode include_prompt"),
        **dict.fromkeys(POOLING_SWITCHES, ANY),
    },
    "Dense": {
        **_any("in_features out_features bias activation_function"),
        **_ON_THE_EMBEDDING,
        "use_residual": (False,),
    },
    "Normalize": _ON_THE_EMBEDDING,
}
# The library's name for the transformer's task, the model's output that it reads, and its own name for that.
_CALLS = {
    EMBEDDER: ("feature-extraction", "last_hidden_state", "token_embeddings"),
    CROSS_ENCODER: ("sequence-classification", "logits", "scores"),
}


class Step(NamedTuple):
    kind: str  # the name of its class in sentence-transformers, such as Dense
    folder: Path
    settings: dict[str, Any]


class SentenceFiles(NamedTuple):
    steps: tuple[Step, ...] = ()  # those after the transformer
    general: Mapping[str, Any] = {}
    tokenizer_arguments: Mapping[str, Any] = {}
    config_arguments: Mapping[str, Any] = {}
    lower_case: bool = False
    message_format: str | None = None  # "flat", "structured" or "auto", if texts go through the chat template


def read_sentence_files(saved: Saved, model_type: str) -> SentenceFiles:
    modules = read_json(saved.folder / "modules.json", list)
    general = saved.read("config_sentence_transformers.json", _GENERAL) if modules else {}
    if not modules or general.get("model_type", EMBEDDER) != model_type:
        if general.get("model_type", EMBEDDER) not in _CALLS:
            saved.refuse(f"a sentence-transformers {general['model_type']}")
        if not modules or model_type == CROSS_ENCODER:  # which passes over the files of another kind of model
            return SentenceFiles(message_format="auto")
    # Early releases named this file after the architecture.
    names = ["sentence_bert_config.json", *sorted(path.name for path in saved.folder.glob("sentence_*_config.json"))]
    name = next((name for name in names if read_json(saved.folder / name)), names[0])
    task, output, own_output = _CALLS[model_type]
    settings = saved.read(name, {**_TRANSFORMER, "transformer_task": (task,), "module_output_name": (own_output,)})

    def arguments(old_name: str, new_name: str) -> dict[str, Any]:
        return dict(settings.get(old_name) or settings.get(new_name) or {})

    saved.checked(arguments("model_args", "model_kwargs"), _MODEL_ARGUMENTS, name)
    tokenizer = saved.checked(arguments("tokenizer_args", "processor_kwargs"), _TOKENIZER_ARGUMENTS, name)
    if settings.get("max_seq_length"):
        tokenizer.setdefault("model_max_length", settings["max_seq_length"])
    modalities = saved.checked(settings.get("modality_config") or {}, _any("text message"), name)
    formats = ("flat", "structured", "auto")
    for call in modalities.values():
        saved.checked(call, {"method": ("forward",), "method_output_name": (output,), "format": formats}, name)
    return SentenceFiles(
        _steps(saved, modules, model_type),
        general,
        tokenizer,
        arguments("config_args", "config_kwargs"),
        bool(settings.get("do_lower_case")),
        modalities["message"].get("format", "auto") if "message" in modalities else None,
    )


def activation(saved: Saved, path: str) -> Any:
    """`path` names a class, as in torch.nn.modules.activation.Tanh. None if it is not torch's."""
    if path.startswith("torch.nn.") and (found := getattr(torch.nn, path.rpartition(".")[2], None)):
        return found()
    saved.refuse(f"the activation {path}")
    return None


def _steps(saved: Saved, modules: list[dict[str, Any]], model_type: str) -> tuple[Step, ...]:
    for module in modules:
        saved.checked(module, _any("idx name path type kwargs"), "modules.json")
        if not module["type"].startswith("sentence_transformers."):
            saved.refuse(f"a model with code of its own ({module['type']} in modules.json)")
    first, *kinds = (module["type"].rpartition(".")[2] for module in modules)
    fits = kinds[:1] == ["Pooling"] and {*kinds[1:]} <= {"Dense", "Normalize"} if model_type == EMBEDDER else not kinds
    if first != "Transformer" or not fits:
        raise ConfigError(no_handler_for(f"the sentence-transformers steps {', '.join([first, *kinds])}"))
    if modules[0]["path"]:
        saved.refuse(f"a transformer in the folder {modules[0]['path']}")
    return tuple(
        Step(kind, saved.folder / module["path"], saved.read(str(Path(module["path"], "config.json")), _STEPS[kind]))
        for kind, module in zip(kinds, modules[1:])
    )
