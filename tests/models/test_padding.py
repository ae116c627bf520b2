"""A text gets the answer that it gets alone, whatever an architecture makes of padding."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from models.tiny import BERT, SIZES, TEXTS, WORDS, alone, saved, served, word_tokenizer

XLNET = {"vocab_size": len(WORDS), "d_model": 8, "n_layer": 1, "n_head": 2, "d_inner": 8, "initializer_range": 0.5}
GPT2 = {**SIZES, "n_positions": 32, "initializer_range": 0.5, "bos_token_id": 2, "eos_token_id": 3}
BART = {"vocab_size": len(WORDS), "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.5}
LIKE_LENGTHS = ["a fine film", "dull", "a dull dull film is this", "", "fine ."]


@pytest.mark.parametrize(
    ("family", "sizes", "can_share"),
    [
        ("Bert", BERT, True),
        ("XLNet", {**XLNET, "pad_token_id": 0}, True),
        ("GPT2", {**GPT2, "pad_token_id": 0}, True),
        ("Bart", {**BART, "pad_token_id": 0, "eos_token_id": 3, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}, True),
        ("GPT2", GPT2, False),  # with no pad token, it takes no batch
        ("ConvBert", {**BERT, "embedding_size": 8, "pad_token_id": 0}, False),
        ("FNet", {**BERT, "pad_token_id": 0}, False),
    ],
)
def test_padding_changes_nothing(tmp_path, caplog, family, sizes, can_share):
    config = getattr(transformers, f"{family}Config")(**sizes)
    own_inputs = {"Bart": ["input_ids", "attention_mask"], "FNet": ["input_ids", "token_type_ids"]}
    tokenizer = word_tokenizer(model_input_names=own_inputs[family]) if family in own_inputs else word_tokenizer()
    model, _ = saved(tmp_path, f"{family}ForSequenceClassification", config, tokenizer)
    found = served(tmp_path, "text-classification").infer({"text": LIKE_LENGTHS + TEXTS})
    expected = torch.cat([alone(model, tokenizer, text).logits for text in LIKE_LENGTHS + TEXTS])
    np.testing.assert_allclose(found["logits"], expected, atol=2e-5)
    assert ("padding would change its answers" not in caplog.text) == can_share


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU keeps the checkpoint's precision")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_checkpoint_runs_in_32_bits_on_a_cpu(tmp_path, dtype):
    model, tokenizer = saved(tmp_path, "BertForSequenceClassification")
    model.to(dtype).save_pretrained(tmp_path)
    found = served(tmp_path, "text-classification").infer({"text": LIKE_LENGTHS})
    expected = torch.cat([alone(model.float(), tokenizer, text).logits for text in LIKE_LENGTHS])
    np.testing.assert_allclose(found["logits"], expected, atol=1e-5)


def test_any_texts_keep_their_order_and_their_answers(tmp_path):
    model, tokenizer = saved(tmp_path, "BertForSequenceClassification")
    handler = served(tmp_path, "text-classification")

    @settings(max_examples=25)
    @given(st.lists(st.lists(st.sampled_from(WORDS), max_size=40).map(" ".join), min_size=1, max_size=60))
    def check(texts):
        expected = torch.cat([alone(model, tokenizer, text).logits for text in texts])
        np.testing.assert_allclose(handler.infer({"text": texts})["logits"], expected, atol=2e-5)

    check()
    many = handler.infer({"text": LIKE_LENGTHS * 500})["logits"]  # more than the tokenizer is given at once
    np.testing.assert_allclose(many, np.tile(handler.infer({"text": LIKE_LENGTHS})["logits"], (500, 1)), atol=2e-5)
