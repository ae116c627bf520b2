"""Serves a Hugging Face model from the files in its archive. A recipe's `kind` is a key of `TASKS`.

The recipe of an embedding model also holds `pooling` (keys of `POOLINGS`), `normalize`, `max_tokens` (or null),
`lower_case` and `prompt`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable

import torch

from envelopes._core.datatypes import Array
from envelopes._core.errors import ConfigError, RequestError, quote
from envelopes._core.results import json_tensor
from envelopes._worker.tensor_handler import TensorHandler
from envelopes.packed import _images, _texts
from envelopes.packed._pooling import POOLINGS

_ROWS_PER_PASS = 32  # bounds memory, whatever the size of a request
_OFFLINE = {"local_files_only": True, "trust_remote_code": False}
_DEFAULT_NEW_TOKENS = 64
_MAX_NEW_TOKENS = 1024


class _Pretrained(TensorHandler):
    _auto_class = ""

    def __init__(self, recipe: Mapping[str, Any]) -> None:
        self._recipe = recipe

    def initialize(self, context: Any) -> None:
        import transformers

        super().initialize(context)
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call,unused-ignore]
        folder = context.system_properties["model_dir"]
        loader = getattr(transformers, self._auto_class)
        model, report = loader.from_pretrained(folder, output_loading_info=True, **_OFFLINE)
        # transformers fills these with random numbers, so each worker would give answers of its own.
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
            raise ConfigError(f"the checkpoint has no weights for {quote(missing)}; train the model before packing it")
        self.model = model.to(self.device).eval()
        self._load_preprocessor(transformers, folder)

    def _load_preprocessor(self, transformers: Any, folder: str) -> None:
        raise NotImplementedError

    def _classified(self, logits: torch.Tensor) -> dict[str, Any]:
        config = self.model.config
        if config.problem_type == "regression":
            scores = logits
        elif config.problem_type == "multi_label_classification" or logits.shape[1] == 1:
            scores = logits.sigmoid()
        else:
            scores = logits.softmax(1)
        best, classes = scores.max(1)
        return {"label": [str(config.id2label[index]) for index in classes.tolist()], "score": best, "logits": logits}


class _TextModel(_Pretrained):
    def _load_preprocessor(self, transformers: Any, folder: str) -> None:
        # Padding on the left would shift a text's positions by the length of its neighbours.
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="right", **_OFFLINE)
        if len(self._tokenizer) <= len(self._tokenizer.all_special_tokens):
            raise ConfigError("the model has no tokenizer files; save them with tokenizer.save_pretrained")
        positions = getattr(self.model.config, "max_position_embeddings", None) or 0
        table = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
        if (padding := getattr(table, "padding_idx", None)) is not None:
            positions -= padding + 1  # RoBERTa and its kin number their positions from there
        limits = (self._tokenizer.model_max_length, positions, self._recipe.get("max_tokens") or 0)
        self._max_tokens = min((limit for limit in limits if 0 < limit < 1 << 30), default=512)

    def _in_passes(self, run: Callable[[Any], torch.Tensor], *columns: list[str]) -> torch.Tensor:
        """One row for each text, or pair of texts. Those of like length share a pass, which saves padding."""
        pad_id = self._tokenizer.pad_token_id
        # A classifier on a decoder finds a text's end by the configuration's pad token.
        can_pad = pad_id is not None and pad_id == getattr(self.model.config, "pad_token_id", None)
        step = _ROWS_PER_PASS if can_pad else 1
        order = torch.tensor([len(text) for text in columns[0]]).argsort(stable=True)
        results = []
        for indices in torch.split(order, step):
            tokens = self._tokenizer(
                *([column[index] for index in indices.tolist()] for column in columns),
                padding=step > 1,
                truncation=True,
                max_length=self._max_tokens,
                return_tensors="pt",
            )
            if not tokens["attention_mask"].any(1).all():
                raise RequestError("input 'text' holds a text with no tokens")
            with torch.inference_mode():
                results.append(run(tokens.to(self.device)).float().cpu())
        return torch.cat(results)[order.argsort()]


class TextClassifier(_TextModel):
    _auto_class = "AutoModelForSequenceClassification"

    def predict(self, inputs: dict[str, Array]) -> dict[str, Any]:
        columns = [_texts_of(inputs, name) for name in ("text", "text_pair") if name in inputs]
        if len(columns[0]) != len(columns[-1]):
            raise RequestError(f"input 'text' has {len(columns[0])} texts, but 'text_pair' has {len(columns[-1])}")
        return self._classified(self._in_passes(lambda tokens: self.model(**tokens).logits, *columns))


class TextEmbedder(_TextModel):
    _auto_class = "AutoModel"

    def predict(self, inputs: dict[str, Array]) -> dict[str, Any]:
        recipe = self._recipe
        texts = [(recipe["prompt"] + text).strip() for text in _texts_of(inputs)]
        embeddings = self._in_passes(self._pooled, [text.lower() for text in texts] if recipe["lower_case"] else texts)
        return {"embedding": torch.nn.functional.normalize(embeddings) if recipe["normalize"] else embeddings}

    def _pooled(self, tokens: Any) -> torch.Tensor:
        vectors = self.model(**tokens).last_hidden_state.float()
        mask = tokens["attention_mask"].unsqueeze(2).float()
        return torch.cat([POOLINGS[name](vectors, mask) for name in self._recipe["pooling"]], 1)


class TokenClassifier(_TextModel):
    _auto_class = "AutoModelForTokenClassification"

    def _load_preprocessor(self, transformers: Any, folder: str) -> None:
        super()._load_preprocessor(transformers, folder)
        self._tokenizer.model_max_length = self._max_tokens  # the pipeline cuts a text to this
        self._pipeline = transformers.pipeline(
            "token-classification",
            self.model,
            tokenizer=self._tokenizer,
            device=self.device,
            aggregation_strategy="simple",
        )

    def predict(self, inputs: dict[str, Array]) -> dict[str, Any]:
        found: list[Any] = [self._pipeline(text) if text.strip() else [] for text in _texts_of(inputs)]
        return {"entities": json_tensor("entities", found, (len(found),))}


class MaskFiller(_TextModel):
    _auto_class = "AutoModelForMaskedLM"

    def predict(self, inputs: dict[str, Array]) -> dict[str, Any]:
        scores, ids = self._in_passes(self._best_at_mask, _texts_of(inputs)).unbind(1)
        words = [[self._tokenizer.decode([id]).strip() for id in row] for row in ids.long().tolist()]
        return {"token": words, "score": scores}

    def _best_at_mask(self, tokens: Any) -> torch.Tensor:
        is_mask = tokens["input_ids"] == self._tokenizer.mask_token_id
        if (is_mask.sum(1) != 1).any():
            raise RequestError(
                f"each text must hold {self._tokenizer.mask_token} once, within its first {self._max_tokens} tokens"
            )
        scores, ids = self.model(**tokens).logits[is_mask].float().softmax(1).topk(5)
        return torch.stack([scores, ids.float()], 1)


class TextGenerator(_TextModel):
    """Decodes greedily, one text at a time, so that an answer depends on nothing but its request."""

    _auto_class = "AutoModelForCausalLM"

    def predict(self, inputs: dict[str, Array], parameters: dict[str, Any]) -> dict[str, Any]:
        wanted = parameters.get("max_new_tokens", _DEFAULT_NEW_TOKENS)
        if type(wanted) is not int or not 0 < wanted <= _MAX_NEW_TOKENS:
            raise RequestError(f"parameter max_new_tokens must be from 1 to {_MAX_NEW_TOKENS}, not {quote(wanted)}")
        return {"generated_text": [self._generated(text, wanted) for text in _texts_of(inputs)]}

    def _generated(self, text: str, wanted: int) -> str:
        tokens = self._tokenizer(text, return_tensors="pt", return_token_type_ids=False).to(self.device)
        length = tokens["input_ids"].shape[1]
        if not 0 < length < self._max_tokens:
            raise RequestError(f"input 'text' holds a text of {length} tokens; it takes 1 to {self._max_tokens - 1}")
        echoed = 0 if self.model.config.is_encoder_decoder else length
        ids = self.model.generate(**tokens, do_sample=False, max_new_tokens=min(wanted, self._max_tokens - echoed))
        return str(self._tokenizer.decode(ids[0, echoed:], skip_special_tokens=True))


class TextTransformer(TextGenerator):
    _auto_class = "AutoModelForSeq2SeqLM"


class ImageClassifier(_Pretrained):
    _auto_class = "AutoModelForImageClassification"

    def _load_preprocessor(self, transformers: Any, folder: str) -> None:
        # Pillow, so that the answers do not depend on whether torchvision is installed.
        self._processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", **_OFFLINE)

    def predict(self, inputs: dict[str, Array]) -> dict[str, Any]:
        elements = _elements_of(inputs, "image")
        logits = []
        for start in range(0, len(elements), _ROWS_PER_PASS):
            # One at a time: a decoded photograph is hundreds of times the size of the model's input.
            pixels = [
                self._processor(_images.decoded("image", index, element), return_tensors="pt")["pixel_values"]
                for index, element in enumerate(elements[start : start + _ROWS_PER_PASS], start)
            ]
            with torch.inference_mode():
                logits.append(self.model(torch.cat(pixels).to(self.device, self.model.dtype)).logits.float().cpu())
        return self._classified(torch.cat(logits))


def _elements_of(inputs: Mapping[str, Array], name: str) -> Array:
    if not inputs[name].size:
        raise RequestError(f"input {name!r} has no elements")
    return inputs[name].ravel()


def _texts_of(inputs: Mapping[str, Array], name: str = "text") -> list[str]:
    return _texts.decoded(name, _elements_of(inputs, name))


TASKS: dict[str, Callable[[Mapping[str, Any]], TensorHandler]] = {
    "text-classification": TextClassifier,
    "text-embedding": TextEmbedder,
    "token-classification": TokenClassifier,
    "fill-mask": MaskFiller,
    "text-generation": TextGenerator,
    "text-to-text": TextTransformer,
    "image-classification": ImageClassifier,
}
