"""Embeds texts as sentence-transformers does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Callable

import numpy as np
import torch

from envelopes._protocols.notes import PROMPT_TOKENS
from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import ConfigError
from envelopes.packed._huggingface.encoder import EMBEDDING_PARAMETERS, PROMPT_PARAMETERS, Encoded, Encoder, Reading
from envelopes.packed._huggingface.parameters import TaskParameters
from envelopes.packed._huggingface.saved import no_handler_for, read_json
from envelopes.packed._huggingface.sentence_files import EMBEDDER, POOLING_SWITCHES, SentenceFiles, Step, activation
from envelopes.packed._huggingface.text_task import NO_LIMIT
from envelopes.packed._model import decoded

# Each token's weight, by its rank: its place in its own text, from 1, or 0 if it is left out, as padding is.
_WEIGHTS: dict[str, Callable[[Array], Array]] = {
    "cls": lambda ranks: np.arange(ranks.shape[1]) == (ranks > 0).argmax(1, keepdims=True),
    "lasttoken": lambda ranks: ranks == ranks.max(1, keepdims=True, initial=1),
    "mean": lambda ranks: ranks > 0,
    "mean_sqrt_len_tokens": lambda ranks: ranks > 0,
    "weightedmean": lambda ranks: ranks,
}
POOLINGS = {*_WEIGHTS, "max"}


def _pooled_by(mode: str, vectors: torch.Tensor, ranks: Array) -> Any:
    """`vectors` is [texts, tokens, width]."""
    if mode == "max":
        return vectors.masked_fill(torch.tensor(ranks[..., None] == 0, device=vectors.device), -1e9).amax(1).cpu()
    weights = _WEIGHTS[mode](ranks).astype(np.float32)
    if vectors.is_cpu:
        sums = np.einsum("rt,rtw->rw", weights, vectors.numpy())
    else:
        sums = (vectors * torch.tensor(weights[..., None], device=vectors.device)).sum(1).cpu().numpy()
    totals = np.maximum(weights.sum(1, keepdims=True), 1)
    return sums / (np.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals)


def normalize(vectors: Array) -> Any:
    return vectors / np.maximum(np.sqrt((vectors * vectors).sum(1, keepdims=True)), 1e-12)


class TextEmbedder(Encoder):
    auto_class = "AutoModel"
    network_outputs = ("last_hidden_state",)
    sentence_type = EMBEDDER
    parameter_names = ("truncate_dim", *PROMPT_PARAMETERS, *EMBEDDING_PARAMETERS)

    def model_class(self, folder: Path) -> Any:
        import transformers

        # Half of an encoder-decoder, such as T5EncoderModel. AutoModel would build the decoder too.
        (architecture, *_) = read_json(folder / "config.json").get("architectures") or [""]
        return getattr(transformers, architecture if architecture.endswith("T5EncoderModel") else self.auto_class)

    def prepare(self, folder: Path) -> None:
        super().prepare(folder)
        self.prompts = {"query": "", "document": "", **self.prompts}  # the library gives every model these names
        pooling = self.files.steps[0].settings if self.files.steps else {}
        modes = pooling.get("pooling_mode") or [mode for name, mode in POOLING_SWITCHES.items() if pooling.get(name)]
        self.pooling_modes = [modes] if isinstance(modes, str) else modes or ["mean"]
        if not {*self.pooling_modes} <= POOLINGS:
            raise ConfigError(no_handler_for(f"the sentence-transformers pooling {modes}"))
        self._pools_the_prompt = pooling.get("include_prompt", True) or self.message_format
        self._later_steps = [self._dense(step) if step.kind == "Dense" else normalize for step in self.files.steps[1:]]
        self.choose_padding(self._pooled)
        with torch.inference_mode():
            self._width = self._embedded(["a"], Reading())[0].shape[1]

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> dict[str, Any]:
        width = parameters.whole_number("truncate_dim", 1, self._width) or self.files.general.get("truncate_dim")
        is_scaled = parameters.switch("normalize")  # TEI's, which is the last word
        to_length_one = parameters.switch("normalize_embeddings") if is_scaled is None else is_scaled
        embeddings, counts = self._embedded(
            decoded("text", inputs["text"]), self.reading(parameters), is_scaled is False
        )
        embeddings = embeddings[:, :width]
        return {"embedding": normalize(embeddings) if to_length_one else embeddings, PROMPT_TOKENS: counts}

    def _embedded(self, texts: list[str], reading: Reading, is_raw: bool = False) -> tuple[Array, list[int]]:
        left_out = 0
        if reading.prompt and not self._pools_the_prompt:  # the model reads its prompt, but pools only the rest
            (ids,) = self.encode([[reading.prompt]], Reading())["input_ids"]
            left_out = len(ids) - (ids[-1] in self.tokenizer.all_special_ids)
        embeddings, counts = self.run_texts(partial(self._pooled, left_out=left_out), [texts], reading)
        steps = self._later_steps
        for step in steps[:-1] if is_raw and steps[-1:] == [normalize] else steps:
            embeddings = step(embeddings)
        return embeddings, counts

    def _pooled(self, tokens: dict[str, torch.Tensor], mask: Array, left_out: int = 0) -> Any:
        outputs = self.network(tokens)  # a repository's own graph may have sentence-transformers' names
        vectors = outputs.get("last_hidden_state", outputs.get("token_embeddings"))
        if vectors is None or ("sentence_embedding" in outputs and not self.files.steps):
            self.pooling_modes, self._later_steps = [], []  # they are in the graph
            return outputs["sentence_embedding"]
        ranks = mask.cumsum(1) * mask
        if left_out:
            ranks[ranks <= left_out] = 0
        return np.concatenate([_pooled_by(mode, vectors.float(), ranks) for mode in self.pooling_modes], 1)

    def _dense(self, step: Step) -> Callable[[Array], Any]:
        from safetensors.torch import load_file

        settings, file, pickled = step.settings, step.folder / "model.safetensors", step.folder / "pytorch_model.bin"
        linear = torch.nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
        weights = load_file(file) if file.exists() else torch.load(pickled, "cpu", weights_only=True)
        torch.nn.ModuleDict({"linear": linear}).load_state_dict(weights)
        after = activation(self.saved, settings.get("activation_function", "torch.nn.Tanh")) or torch.nn.Tanh()
        layers = torch.nn.Sequential(linear, after).requires_grad_(False).eval()
        return lambda vectors: layers(torch.from_numpy(vectors)).numpy()


class RecipeEmbedder(TextEmbedder):
    """Serves the first archives, whose recipe spells out the embedding.

    It strips each text, ignores a saved `truncate_dim`, and never reads past its tokenizer's length. People have stored
    these vectors, and new ones must go on matching them.
    """

    @cached_property
    def files(self) -> SentenceFiles:
        recipe, folder = self.recipe, self.saved.folder
        steps = Step("Pooling", folder, {"pooling_mode": recipe["pooling"]}), Step("Normalize", folder, {})
        prompts = read_json(folder / "config_sentence_transformers.json").get("prompts") or {}
        general = {"prompts": {**prompts, "default": recipe["prompt"]}, "default_prompt_name": "default"}
        return SentenceFiles(steps if recipe["normalize"] else steps[:1], general)

    def token_limit(self) -> int:
        limit = self.least_limit(self.recipe["max_tokens"] or 0)
        return limit if limit < NO_LIMIT else 512

    def encode(self, columns: Sequence[Sequence[str]], reading: Reading) -> Encoded:
        texts = [(reading.prompt + text).strip() for text in columns[0]]
        texts = [text.lower() for text in texts] if self.recipe["lower_case"] else texts
        return super().encode([texts], reading._replace(prompt=""))
