"""Copies ONNX files into an archive: a graph's weights, and a Hugging Face model that has no weights but a graph."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from envelopes._pack.errors import PackError
from envelopes._pack.hub import downloaded
from envelopes._pack.order import ModelSource
from envelopes._pack.stage import Stage

# In order of preference.
_GRAPHS = ("onnx/model.onnx", "model.onnx", "model_optimized.onnx", "onnx/model_quantized.onnx", "model_quantized.onnx")
_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "pixel_values"}
_EMBEDDER, _POOLED = "sentence-embedding", "sentence_embedding"
# The tasks that can run on a graph, and the outputs of which it must have one.
_OUTPUTS = {
    _EMBEDDER: {"last_hidden_state", "token_embeddings", _POOLED},
    "question-answering": {"start_logits"},
    "image-embedding": {"pooler_output"},
    **{kind: {"logits"} for kind in ("text-classification", "reranking", "token-classification", "fill-mask")},
    "image-classification": {"logits"},
}
_SENTENCE_FILES = (
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
    *("[0-9]_*/config.json", "[0-9]_*/*.safetensors", "[0-9]_Dense/pytorch_model.bin"),
)


def add_external_data(model: Path, stage: Stage) -> Any:
    """Gives the model that it read, or None without the onnx extra."""
    if importlib.util.find_spec("onnx") is None:
        return None  # a handler of the user's does not need the extra, and takes such files from --extra-files
    parsed = _read_model(model)
    for location in sorted(set(_locations(parsed))):
        name = PurePosixPath(location.replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts:
            raise PackError(f"{model} keeps weights outside its folder, in {location!r}; save them beside it")
        if not (model.parent / name).is_file():
            raise PackError(f"{model} keeps weights in {location!r}, which is missing; put that file beside it")
        stage.add(model.parent / name, str(name))
    return parsed


def _read_model(path: Path) -> Any:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise PackError(f"{path} is damaged or cut short; save or copy it again") from None


def _locations(message: Any) -> Iterator[str]:
    """Tensors lie in initializers and attributes, of the graph and of its subgraphs and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(child)


def add_graph(source: ModelSource, folder: Path, stage: Stage, config: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """Gives the recipe. `kind` is what the configuration suggests, and empty for a handler of the user's."""
    if kind and kind not in _OUTPUTS:
        raise PackError(f"{source.name} has no model.safetensors or pytorch_model.bin, which {kind} needs")
    path = _graph_file(source, folder)
    stage.add(path, "model.onnx")
    parsed = add_external_data(path, stage)
    if not kind:
        return {}
    if parsed is None:
        raise PackError(f"{source.name} is an ONNX model; install torchserve-envelopes[onnx]")
    graph = parsed.graph
    inputs = {one.name for one in graph.input} - {one.name for one in graph.initializer}
    outputs = {one.name for one in graph.output}
    if "input_ids" in inputs and not outputs & _OUTPUTS[kind]:  # exported without the head that it was trained with
        kind = _EMBEDDER
    if not inputs <= _INPUTS or not outputs & _OUTPUTS[kind]:
        raise PackError(
            f"pack has no handler for a graph that takes {', '.join(sorted(inputs)):.200} and gives "
            f"{', '.join(sorted(outputs)):.200}; pack {path} itself, or give --handler"
        )
    if kind == _EMBEDDER and not (folder / "modules.json").exists():
        try:
            _add_originals_settings(source, folder, stage, config)
        except PackError:
            if _POOLED not in outputs:
                raise
    return {"kind": kind, "graph": {"file": "model.onnx"}}


def _graph_file(source: ModelSource, folder: Path) -> Path:
    for name in _GRAPHS:
        if source.path is None:
            folder = downloaded(source.name, [f"{name}*", "README.md"])  # its weights may lie in a file beside it
        if (folder / name).is_file():
            return folder / name
    if source.path and len(found := [*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")]) == 1:
        return found[0]
    raise PackError(f"{source.path or source.name} has no model.safetensors, pytorch_model.bin or model.onnx")


def _add_originals_settings(source: ModelSource, folder: Path, stage: Stage, config: Mapping[str, Any]) -> None:
    """A conversion leaves out how the model pools its tokens, how many it reads, and its prompts."""
    name = _base_model(folder / "README.md") or (None if source.path else config.get("_name_or_path"))
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or name == source.name:
        return
    try:
        original = downloaded(name, _SENTENCE_FILES)
    except PackError:
        raise PackError(
            f"{source.name} does not say how to pool its tokens, and Hugging Face did not give {name}, which it was "
            "made from; put that model's modules.json, 1_Pooling and sentence_bert_config.json in a folder with it"
        ) from None
    for path in sorted({path for pattern in _SENTENCE_FILES for path in original.glob(pattern)}):
        stage.add(path, path.relative_to(original).as_posix())


def _base_model(card: Path) -> Any:
    head = re.match(r"\s*---\n(.*?)\n---", card.read_text("utf-8", "replace"), re.DOTALL) if card.is_file() else None
    try:
        named = yaml.safe_load(head[1]).get("base_model") if head else None
    except (yaml.YAMLError, AttributeError):
        return None
    return named[0] if isinstance(named, list) and len(named) == 1 else named
