"""Copies a Hugging Face model into an archive, and reads its task off its files."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from envelopes._pack.errors import PackError
from envelopes._pack.hub import downloaded
from envelopes._pack.onnx_files import add_graph
from envelopes._pack.order import ModelSource
from envelopes._pack.stage import Stage

# Neither code, nor a trainer's pickles, nor data that lies beside the model: only what loading it takes, and the
# signs of what a task must refuse.
_SETTINGS = (
    *("config.json", "generation_config.json", "*processor_config.json", "adapter_config.json", "*quant*_config.json"),
    *("*.index.json", "chat_template.j*", "normalizer.json", "sentence_*_config.json"),
    *("*tokenizer*.json", "*_tokens*.json", "*vocab*.json", "*vocab*.txt", "merges.txt", "*.model", "*.spm", "*.codes"),
    *("modules.json", "config_sentence_transformers.json", "[0-9]_*/*.json", "[0-9]_*/*.safetensors"),
    *("[0-9]_Dense/pytorch_model.bin", "alphabet.json", "language_model/attrs.json", "custom_generate/generate.py"),
)
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference
# By the name of the architecture. The first match wins.
_TEXT_TASKS = {
    r"ForSequenceClassification$": "text-classification",
    r"ForTokenClassification$": "token-classification",
    r"ForQuestionAnswering(Simple)?$": "question-answering",
    r"ForMaskedLM$": "fill-mask",
    r"(ForCausalLM|LMHeadModel)$": "text-generation",
    r"(ForConditionalGeneration|MTModel)$": "text-to-text",
    r"Model$": "sentence-embedding",
}
_PICTURE_AND_SOUND_TASKS = {
    r"ForImageClassification(WithTeacher)?$": "image-classification",
    r"^(CLIP|Siglip)Model$": "text-and-image-embedding",
    r"ForObjectDetection$": "object-detection",
    r"^WhisperForConditionalGeneration$": "speech-to-text-whisper",
    r"ForCTC$": "speech-to-text-ctc",
}
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_CROSS_ENCODER_KEYS = {"sentence_transformers", "sbert_ce_default_activation_function"}
_RERANKER_NAME = re.compile(r"re-?rank|cross-?encoder", re.IGNORECASE)


def settings_folder(source: ModelSource) -> Path:
    """A folder with all but the weights, which are fetched only once the model is known to be of use."""
    folder = source.path or downloaded(source.name, _SETTINGS)
    if not (folder / "config.json").is_file():
        raise PackError(f"{source.name} has no config.json, so it is not a transformers model")
    return folder


def add_files(source: ModelSource, folder: Path, stage: Stage, kind: str) -> dict[str, Any]:
    """Gives the recipe, or none if `kind` is empty."""
    details = {"kind": kind} if kind else {}
    for pattern in _WEIGHTS:
        if source.path is None:
            folder = downloaded(source.name, (*_SETTINGS, pattern))
        if any(folder.glob(pattern)):
            break
    else:
        details = add_graph(source, folder, stage, _read(folder / "config.json"), kind)
    for path in sorted({path for one in (*_SETTINGS, pattern) for path in folder.glob(one) if path.is_file()}):
        # The index of another set of weights would send transformers looking for it.
        if not path.name.endswith(".index.json") or path.match(f"{pattern}.index.json"):
            stage.add(path, path.relative_to(folder).as_posix())
    return details


def recipe(folder: Path) -> dict[str, Any]:
    return {"kind": _task(folder, _read(folder / "config.json"))}


def _task(folder: Path, config: dict[str, Any]) -> str:
    if "pretrained_cfg" in config:  # timm's, whose preprocessing is in this file too
        if config.get("num_classes") == 0:
            raise _no_handler("a timm model with no classifier")
        return "timm-classification"
    architecture = (config.get("architectures") or ["a model with no architecture in its config.json"])[0]
    has_processor = any((folder / name).exists() for name in _PROCESSOR_FILES)
    if task := _first_match(_PICTURE_AND_SOUND_TASKS, architecture):
        if not has_processor:
            raise PackError(f"{folder} has no preprocessor_config.json; save it with processor.save_pretrained")
        return task
    task = _first_match(_TEXT_TASKS, architecture)
    is_pooled = (folder / "modules.json").exists() and b'Pooling"' in (folder / "modules.json").read_bytes()
    if is_pooled or ((folder / "modules.json").exists() and task != "text-classification"):
        return "sentence-embedding"
    is_of_pictures = "num_channels" in config and not any(key.endswith("_config") for key in config)
    if has_processor and is_of_pictures and re.search(r"Model(WithProjection)?$", architecture):
        return "image-embedding"
    is_whole_encoder_decoder = config.get("is_encoder_decoder") and not architecture.endswith("EncoderModel")
    if task is None or has_processor or (task == "sentence-embedding" and is_whole_encoder_decoder):
        raise _no_handler(architecture)
    return "reranking" if task == "text-classification" and _is_reranker(folder, config) else task


def _is_reranker(folder: Path, config: dict[str, Any]) -> bool:
    """A scorer of single texts has one label too, so it takes a mark of sentence-transformers, or a telling name."""
    if len(config.get("id2label") or ()) != 1:
        return False
    folder = folder.resolve()
    name = folder.parent.parent.name if folder.parent.name == "snapshots" else folder.name  # the hub's cache has the id
    is_marked = (folder / "modules.json").exists() or not _CROSS_ENCODER_KEYS.isdisjoint(config)
    return is_marked or bool(_RERANKER_NAME.search(f"{name} {config.get('_name_or_path')}"))


def _first_match(tasks: dict[str, str], architecture: str) -> str | None:
    return next((task for pattern, task in tasks.items() if re.search(pattern, architecture)), None)


def _no_handler(what: str) -> PackError:
    return PackError(f"pack has no handler for {what}; serve it with a handler of your own, given with --handler")


def _read(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise PackError(f"{path} is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise PackError(f"{path} is not what save_pretrained writes")
    return document
