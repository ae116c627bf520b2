"""Embeds texts as sentence-transformers does."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any, Callable

import torch
from torch.nn.functional import normalize

from envelopes._protocols.notes import PROMPT_TOKENS
from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import RequestError, quote
from envelopes.packed import _texts
from envelopes.packed._huggingface.parameters import TaskParameters
from envelopes.packed._huggingface.passes import Passes
from envelopes.packed._huggingface.pooling import POOLINGS
from envelopes.packed._huggingface.sentence_files import Embedding, Step, read_embedding, read_prompts, read_settings
from envelopes.packed._huggingface.text_task import TextTask

_MAX_PROMPT_CHARACTERS = 2000


class TextEmbedder(TextTask):
    auto_class = "AutoModel"
    parameter_names = ("truncate_dim", "prompt_name", "prompt", "normalize_embeddings")

    def model_class(self, folder: Path) -> Any:
        import transformers

        # Half of an encoder-decoder, such as T5EncoderModel. AutoModel would build the decoder too.
        (architecture, *_) = read_settings(folder / "config.json").get("architectures") or [""]
        return getattr(transformers, architecture if architecture.endswith("T5EncoderModel") else self.auto_class)

    def prepare(self, folder: Path) -> None:
        self.embedding, self._prompts = self.embedding_of(folder), read_prompts(folder)
        super().prepare(folder)
        if self.embedding.lower_case and self.tokenizer.is_fast:
            _add_lower_casing(self.tokenizer.backend_tokenizer)
        self._later_steps = [_dense(step) if step.kind == "Dense" else normalize for step in self.embedding.later_steps]
        self._passes = Passes(self.model, self.tokenizer, self.max_length)
        self._passes.choose_padding(self._pooled)
        self._width = self._embedded(["a"], "")[0].shape[1]

    def embedding_of(self, folder: Path) -> Embedding:
        return read_embedding(folder)

    def token_limit(self) -> int:
        """The length that the model was saved with overrules its tokenizer's. A table of positions overrules both."""
        if not (saved := self.embedding.max_length):
            return super().token_limit()
        tables = [name for name, module in self.model.named_modules() if isinstance(module, torch.nn.Embedding)]
        has_table = any("position" in name or name.endswith("wpe") for name in tables)
        return min(saved, self.positions()) if has_table and self.positions() > 0 else saved

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> dict[str, Any]:
        width = parameters.whole_number("truncate_dim", 1, self._width) or self.embedding.truncate_dim
        to_length_one = parameters.switch("normalize_embeddings")
        embeddings, counts = self._embedded(_texts.decoded("text", inputs["text"]), self._prompt(parameters))
        embeddings = embeddings[:, :width]
        return {"embedding": normalize(embeddings) if to_length_one else embeddings.contiguous(), PROMPT_TOKENS: counts}

    def prompted(self, prompt: str, text: str) -> str:
        return prompt + text

    def _prompt(self, parameters: TaskParameters) -> str:
        prompt, name = (parameters.text(key, _MAX_PROMPT_CHARACTERS) for key in ("prompt", "prompt_name"))
        if name is None:
            return self.embedding.default_prompt if prompt is None else prompt
        if prompt is not None:
            raise RequestError("give one of the parameters prompt and prompt_name, not both")
        if name not in self._prompts:
            raise RequestError(f"parameter prompt_name must be one of {', '.join(self._prompts)}, not {quote(name)}")
        return self._prompts[name]

    def _embedded(self, texts: list[str], prompt: str) -> tuple[torch.Tensor, list[int]]:
        texts = [self.shortened(self.prompted(prompt, text)) for text in texts]
        if self.embedding.lower_case and not self.tokenizer.is_fast:
            texts = [text.lower() for text in texts]
        pool = partial(self._pooled, left_out=self._unpooled_tokens(prompt))
        embeddings, counts = self._passes.run_texts(pool, texts)
        for step in self._later_steps:
            embeddings = step(embeddings)
        return embeddings, counts

    def _unpooled_tokens(self, prompt: str) -> int:
        """Some models read their prompt, but leave its tokens out of the pooling."""
        if not prompt or self.embedding.pools_the_prompt:
            return 0
        ids = self.tokenizer(prompt, truncation=True, max_length=self.max_length)["input_ids"]
        return len(ids) - bool(ids and ids[-1] in self.tokenizer.all_special_ids)

    def _pooled(self, tokens: dict[str, torch.Tensor], mask: torch.Tensor, left_out: int = 0) -> torch.Tensor:
        vectors = self.model(**tokens).last_hidden_state.float()
        ranks = mask.cumsum(1) * mask
        ranks = (ranks * (ranks > left_out)).unsqueeze(2).float()
        return torch.cat([POOLINGS[name](vectors, ranks) for name in self.embedding.pooling], 1)


class RecipeEmbedder(TextEmbedder):
    """Serves the archives of release 0.1.0, whose recipe spells out the embedding.

    It strips each text, ignores a saved `truncate_dim`, and never reads past its tokenizer's length. That differs from
    sentence-transformers, but people have stored these vectors, and new ones must go on matching them.
    """

    def embedding_of(self, folder: Path) -> Embedding:
        recipe = self.recipe
        later_steps = [Step("Normalize", folder, {})] if recipe["normalize"] else []
        return Embedding(recipe["pooling"], later_steps, recipe["max_tokens"], False, recipe["prompt"])

    def token_limit(self) -> int:
        return self.least_limit(self.embedding.max_length or 0)

    def prompted(self, prompt: str, text: str) -> str:
        text = (prompt + text).strip()
        return text.lower() if self.recipe["lower_case"] else text


def _add_lower_casing(tokenizer: Any) -> None:
    """In the tokenizer and not before it, so that a special token written in a text, such as [SEP], stays one."""
    from tokenizers.normalizers import Lowercase, Sequence

    tokenizer.normalizer = Sequence([Lowercase(), *([] if tokenizer.normalizer is None else [tokenizer.normalizer])])


def _dense(step: Step) -> Callable[[torch.Tensor], torch.Tensor]:
    from safetensors.torch import load_file

    settings, file = step.settings, step.folder / "model.safetensors"
    linear = torch.nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
    weights = (
        load_file(file) if file.exists() else torch.load(step.folder / "pytorch_model.bin", "cpu", weights_only=True)
    )
    torch.nn.ModuleDict({"linear": linear}).load_state_dict(weights)
    activation = getattr(torch.nn, settings.get("activation_function", "Tanh").rpartition(".")[2])
    return torch.nn.Sequential(linear, activation()).requires_grad_(False).eval()
