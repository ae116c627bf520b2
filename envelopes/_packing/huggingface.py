"""Copies a Hugging Face model into an archive, and reads off its files how to serve it."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path
from typing import Any

from envelopes._packing.errors import PackError
from envelopes._packing.sources import ModelSource
from envelopes._packing.stage import Stage

# Neither code, nor a trainer's pickles, nor data that lies beside the model: only what loading it takes.
_SETTINGS = (
    *("*config.json", "*.index.json", "chat_template.j*", "normalizer.json"),
    *("tokenizer*.json", "*_tokens*.json", "*vocab*.json", "*vocab*.txt", "merges.txt", "*.model", "*.spm", "*.codes"),
    *("modules.json", "config_sentence_transformers.json", "[0-9]_*/*.json", "[0-9]_*/*.safetensors"),
)
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference
_TASKS = {
    r"ForSequenceClassification$": "text-classification",
    r"ForImageClassification(WithTeacher)?$": "image-classification",
    r"ForTokenClassification$": "token-classification",
    r"ForMaskedLM$": "fill-mask",
    r"(ForCausalLM|LMHeadModel)$": "text-generation",
    r"(ForConditionalGeneration|MTModel)$": "text-to-text",
    r"Model$": "text-embedding",
}
_POOLING_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_OWN_HANDLER = "serve it with a handler of your own, given with --handler"


def settings_folder(source: ModelSource) -> Path:
    """A folder with all but the weights, which are fetched only once the model is known to be of use."""
    folder = source.path or _downloaded(source.name, _SETTINGS)
    if not (folder / "config.json").is_file():
        raise PackError(f"{source.name} has no config.json, so it is not a transformers model")
    return folder


def add_files(source: ModelSource, folder: Path, stage: Stage) -> None:
    for pattern in _WEIGHTS:
        if source.path is None:
            folder = _downloaded(source.name, (*_SETTINGS, pattern))
        if any(folder.glob(pattern)):
            break
    else:
        raise PackError(f"{source.path or source.name} has no weights: no model.safetensors or pytorch_model.bin")
    for path in sorted({path for one in (*_SETTINGS, pattern) for path in folder.glob(one) if path.is_file()}):
        # The index of another set of weights would send transformers looking for it.
        if not path.name.endswith(".index.json") or path.match(f"{pattern}.index.json"):
            stage.add(path, path.relative_to(folder).as_posix())


def recipe(folder: Path) -> dict[str, Any]:
    config = _read(folder / "config.json")
    architecture = (config.get("architectures") or ["a model with no architecture in its config.json"])[0]
    task = next((task for pattern, task in _TASKS.items() if re.search(pattern, architecture)), None)
    if (folder / "modules.json").exists() and task != "text-classification":
        return _sentence_recipe(folder)
    if (folder / "preprocessor_config.json").exists() != (task == "image-classification"):
        if task == "image-classification":
            raise PackError(f"{folder} has no preprocessor_config.json; save it with processor.save_pretrained")
        task = None
    if task is None or (task == "text-embedding" and config.get("is_encoder_decoder")):
        raise PackError(f"pack has no handler for {architecture}; {_OWN_HANDLER}")
    return _embedding_recipe(["mean"]) if task == "text-embedding" else {"kind": task}


def _embedding_recipe(pooling: list[str]) -> dict[str, Any]:
    plain = {"normalize": False, "max_tokens": None, "lower_case": False, "prompt": ""}
    return {"kind": "text-embedding", "pooling": pooling, **plain}


def _sentence_recipe(folder: Path) -> dict[str, Any]:
    modules = _read(folder / "modules.json", list)
    steps = [module["type"].rpartition(".")[2] for module in modules]
    if steps not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise PackError(f"pack has no handler for the sentence-transformers steps {', '.join(steps)}; {_OWN_HANDLER}")
    pooling = _read(folder / modules[1]["path"] / "config.json")
    modes = pooling.get("pooling_mode") or [mode for switch, mode in _POOLING_SWITCHES.items() if pooling.get(switch)]
    modes = [modes] if isinstance(modes, str) else modes
    text = _read_optional(folder / "sentence_bert_config.json")
    general = _read_optional(folder / "config_sentence_transformers.json")
    prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name"), "")
    if (
        not modes
        or not {*modes} <= {*_POOLING_SWITCHES.values()}
        or (prompt and not pooling.get("include_prompt", True))
    ):
        raise PackError(f"pack has no handler for this model's pooling; {_OWN_HANDLER}")
    return {
        **_embedding_recipe(modes),
        "normalize": "Normalize" in steps,
        "max_tokens": text.get("max_seq_length"),
        "lower_case": bool(text.get("do_lower_case")),
        "prompt": prompt,
    }


def _read_optional(path: Path) -> Any:
    return _read(path) if path.exists() else {}


def _read(path: Path, kind: type = dict) -> Any:
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise PackError(f"{path} is not JSON: {error}") from None
    if not isinstance(document, kind):
        raise PackError(f"{path} is not what save_pretrained writes")
    return document


def _downloaded(model_id: str, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        return Path(snapshot_download(model_id, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's errors have changed their base classes along with its HTTP library
        first_sentence = re.split(r"\.\s|\n", str(error).strip())[0]
        reason = f"{type(error).__name__}: {first_sentence:.200}"
        raise PackError(
            f"{model_id!r} is no file or folder here, and Hugging Face did not give it ({reason}); "
            "check the name, and set HF_TOKEN for a private model"
        ) from None
