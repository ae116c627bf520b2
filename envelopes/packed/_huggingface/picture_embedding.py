"""Embeds pictures, and with CLIP or SigLIP also texts, in the same space."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import pad

from envelopes._protocols.json_tensors import LONE_INPUT
from envelopes._protocols.notes import PROMPT_TOKENS
from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import ConfigError, RequestError, quote
from envelopes.packed._huggingface.embedding import normalize
from envelopes.packed._huggingface.encoder import EMBEDDING_PARAMETERS, Encoder
from envelopes.packed._huggingface.parameters import TaskParameters
from envelopes.packed._huggingface.pictures import ImageClassifier
from envelopes.packed._huggingface.saved import no_handler_for, read_json
from envelopes.packed._model import decoded

_POOLED = "pooler_output"


class ImageEmbedder(ImageClassifier):
    """Gives what transformers' image-feature-extraction pipeline does with `pool=True`, or the model's projection."""

    network_outputs: tuple[str, ...] = (_POOLED,)
    parameter_names: tuple[str, ...] = ("normalize_embeddings",)
    unused_weights = re.compile(r"\.mask_token$")  # not the pooler's, here

    def model_class(self, folder: Path) -> Any:
        import transformers

        name = read_json(folder / "config.json")["architectures"][0]
        if getattr(found := getattr(transformers, name, None), "main_input_name", None) != "pixel_values":
            raise ConfigError(no_handler_for(name))
        return found

    def call(self, weights: Any, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        result = weights(**inputs)
        if (pooled := result.get("image_embeds", result.get(_POOLED))) is None:
            raise ConfigError(no_handler_for(f"{type(weights).__name__}, which gives no one vector for a picture"))
        return {_POOLED: pooled}

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> dict[str, Any]:
        return _embedding(self.run_pictures(inputs["image"], _POOLED).flatten(1).numpy(), parameters)


class TextAndImageEmbedder(Encoder, ImageEmbedder):
    """Gives `get_text_features` or `get_image_features`. Its schema can require neither input, so that is done here."""

    input_names = ()
    network_outputs = ()
    parameter_names = EMBEDDING_PARAMETERS
    _most_shared_rows = ImageEmbedder._most_shared_rows

    def model_class(self, folder: Path) -> Any:
        import transformers

        return transformers.AutoModel

    def positions(self) -> int:
        return int(self.model.config.text_config.max_position_embeddings)

    def prepare(self, folder: Path) -> None:
        Encoder.prepare(self, folder)
        ImageEmbedder.prepare(self, folder)
        self.message_format = None
        self.choose_padding(self._features)

    def call(self, weights: Any, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        found = (weights.get_image_features if "pixel_values" in inputs else weights.get_text_features)(**inputs)
        return {_POOLED: getattr(found, _POOLED, found)}  # transformers 4 gives the bare tensor

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> dict[str, Any]:
        name, elements = next(iter(inputs.items()), ("", None))
        if (
            len(inputs) != 1
            or name not in ("text", "image", LONE_INPUT)
            or elements is None
            or elements.dtype != object
        ):
            raise RequestError(f"the model takes one BYTES input, named text or image; it was sent {quote([*inputs])}")
        if name != "text":  # a file that is the whole body has no name
            return ImageEmbedder.answer(self, {"image": elements}, parameters)
        features, counts = self.run_texts(self._features, [decoded(name, elements)], self.reading(parameters))
        return {**_embedding(features, parameters), PROMPT_TOKENS: counts}

    def _features(self, tokens: dict[str, torch.Tensor], mask: Array) -> Any:
        tokens = {name: tokens[name] for name in ("input_ids", "attention_mask") if name in tokens}
        # SigLIP was trained to read its last place, whatever the text's length.
        if self.model.config.model_type == "siglip":
            fillers, more = {"input_ids": self.tokenizer.pad_token_id}, (0, self.max_length - mask.shape[1])
            tokens = {name: pad(ids, more, value=fillers.get(name, 0)) for name, ids in tokens.items()}
        return self.network(tokens)[_POOLED]


def _embedding(vectors: Array, parameters: TaskParameters) -> dict[str, Any]:
    is_scaled = parameters.switch("normalize_embeddings") or parameters.switch("normalize")
    return {"embedding": normalize(vectors) if is_scaled else vectors}
