"""Embedders, against sentence-transformers itself."""

import json

import numpy as np
import pytest
import torch
import transformers
from models.tiny import BERT, TEXTS, byte_tokenizer, edit, saved, served
from sentence_transformers import SentenceTransformer

from envelopes.packed._huggingface.embedding import POOLINGS

modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules", reason="needs Python 3.10")

SPACED = ["  A fine film.\n", "dull", " ", "Ünï 🙂 " * 20]
PROMPTS = {"query": "Ask: ", "passage": "Say: "}


def built(folder, pooling="mean", later_steps=(), include_prompt=True, **settings):
    """Its tokenizer has a token for each space and capital, so that stripping or lowering a text shows."""
    config = transformers.BertConfig(**{**BERT, "vocab_size": 257, "max_position_embeddings": 64})
    saved(folder / "bare", "BertModel", config, byte_tokenizer(model_max_length=32))
    steps = [modules.Transformer(str(folder / "bare")), modules.Pooling(8, pooling, include_prompt), *later_steps]
    SentenceTransformer(modules=steps, **settings).save(str(folder), create_model_card=False)


def assert_as_the_library(folder, texts=SPACED, *parameter_sets):
    handler, library = served(folder, "sentence-embedding"), SentenceTransformer(str(folder))
    for parameters in ({}, *parameter_sets):
        expected = np.stack([library.encode(text, **parameters) for text in texts])
        np.testing.assert_allclose(handler.infer({"text": texts}, parameters)["embedding"], expected, atol=2e-5)
    return handler


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_and_named_prompts(tmp_path, include_prompt):
    built(tmp_path, sorted(POOLINGS), include_prompt=include_prompt, prompts=PROMPTS, default_prompt_name="passage")
    handler = assert_as_the_library(tmp_path, SPACED, {"prompt_name": "query"}, {"prompt": "Own "}, {"prompt": ""})
    with pytest.raises(AssertionError, match=r"400.*prompt_name must be one of .*passage.*not 'title'"):
        handler.infer({"text": ["a"]}, {"prompt_name": "title"})


def test_truncate_dim_as_saved_and_as_asked_for(tmp_path):
    built(tmp_path, later_steps=[modules.Normalize()], truncate_dim=5)
    handler = assert_as_the_library(tmp_path, SPACED, {"truncate_dim": 7}, {"normalize_embeddings": True})
    assert handler.infer({"text": ["a"]})["embedding"].shape == (1, 5)
    with pytest.raises(AssertionError, match=r"400.*truncate_dim must be a whole number from 1 to 8"):
        handler.infer({"text": ["a"]}, {"truncate_dim": 9})


@pytest.mark.parametrize("settings", [{"max_seq_length": 9}, {"max_seq_length": 50}, {"do_lower_case": True}])
def test_the_saved_length_overrules_the_tokenizers_and_case_may_be_lowered(tmp_path, settings):
    built(tmp_path)
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps(settings))
    assert_as_the_library(tmp_path)


def test_pooling_as_early_releases_of_the_library_saved_it(tmp_path):
    built(tmp_path)
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 8, **switches}))
    assert_as_the_library(tmp_path)


def test_dense_layers_in_their_order(tmp_path):
    linear = modules.Dense(6, 4, bias=False, activation_function=torch.nn.Identity())
    built(tmp_path, later_steps=[modules.Dense(8, 6), modules.Normalize(), linear])
    assert_as_the_library(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [("BertModel", None), ("T5EncoderModel", transformers.T5Config(vocab_size=16, d_model=8, d_ff=8, num_layers=1))],
)
def test_a_bare_encoder(tmp_path, architecture, config):
    saved(tmp_path, architecture, config)
    assert_as_the_library(tmp_path, TEXTS)


def test_what_would_be_left_out_is_refused(tmp_path):
    built(tmp_path, later_steps=[modules.Dense(8, 8, use_residual=True)])
    with pytest.raises(ValueError, match="no handler for the setting use_residual in 2_Dense"):
        served(tmp_path, "sentence-embedding")
    built(tmp_path, later_steps=[modules.LayerNorm(8)])
    with pytest.raises(ValueError, match="steps Transformer, Pooling, LayerNorm"):
        served(tmp_path, "sentence-embedding")
    built(tmp_path)
    edit(tmp_path / "sentence_bert_config.json", processing_kwargs={"text": {"max_length": 4}})
    with pytest.raises(ValueError, match="setting processing_kwargs"):
        served(tmp_path, "sentence-embedding")
