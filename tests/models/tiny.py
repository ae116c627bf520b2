"""Tiny Hugging Face models with random weights, and a way to serve one in this process."""

import json
import tempfile
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from envelopes import packed
from envelopes._pack import huggingface
from envelopes.testing import LocalModel

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "fine", "dull", "film", "this", "example", "is", "."]
TEXTS = ["a fine fine film", "dull", "", "a dull film " * 30]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT = {**SIZES, "intermediate_size": 8, "max_position_embeddings": 32, "initializer_range": 0.5}

needs_transformers_5 = pytest.mark.skipif(transformers.__version__.startswith("4."), reason="needs transformers 5")


def word_tokenizer(**settings):
    """It pads on the left, which is wrong for most of the models that it is saved with."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.txt").write_text("\n".join(WORDS))
        return transformers.BertTokenizerFast.from_pretrained(
            folder, padding_side="left", model_max_length=32, **settings
        )


def byte_tokenizer(**settings):
    """One token for each byte, so that every space counts and most characters take several tokens."""
    alphabet = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = {"eos_token": "<end>", "pad_token": "<end>", "model_input_names": ["input_ids", "attention_mask"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **{**special, **settings})


def saved(folder, architecture, config=None, tokenizer=None):
    torch.manual_seed(0)
    model = getattr(transformers, architecture)(config or transformers.BertConfig(**BERT)).eval()
    model.save_pretrained(folder)
    tokenizer = tokenizer or word_tokenizer()
    tokenizer.save_pretrained(folder)
    return model.requires_grad_(False), tokenizer


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def served(folder, kind):
    """`kind` is spelled out by each test, since archives hold it and so it may never change."""
    assert huggingface.recipe(folder) == {"kind": kind}
    return served_by_recipe(folder, {"kind": kind})


def served_by_recipe(folder, recipe):
    (folder / "envelopes-model.json").write_text(json.dumps({"format_version": 2, **recipe}))
    return LocalModel(packed.entry_point(str(folder / "handler.py")), model_dir=folder, config={"batchSize": 4})


def alone(model, tokenizer, *texts):
    """Unlike a lone string, a list of one keeps an empty second text as part of a pair."""
    return model(**tokenizer(*([text] for text in texts), truncation=True, return_tensors="pt"))


def texts_of(array):
    return [element.decode() for element in array]
