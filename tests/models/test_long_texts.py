"""A long text gives the tokens that truncation gives, and the tokenizer reads only a little of it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models.tiny import byte_tokenizer, word_tokenizer

from envelopes import RequestError
from envelopes.packed._huggingface.long_texts import Shortener

TOKENIZERS = [word_tokenizer(), word_tokenizer(truncation_side="left"), byte_tokenizer()]
PARTS = st.sampled_from(["a ", "fine", " film.", " ", "\n", "é", "🙂 ", "[SEP]", "x", "漢"])


class Metered:
    def __init__(self, tokenizer):
        self.tokenizer, self.truncation_side, self.characters = tokenizer, tokenizer.truncation_side, 0

    def __call__(self, text, **settings):
        self.characters += len(text)
        return self.tokenizer(text, **settings)


@settings(max_examples=60)
@given(st.sampled_from(TOKENIZERS), st.lists(st.tuples(PARTS, st.sampled_from([1, 3, 101, 900])), max_size=12))
def test_the_tokens_are_those_of_the_whole_text(tokenizer, runs):
    text = "".join(part * count for part, count in runs)
    found, expected = tokenizer([Shortener(tokenizer, 32)(text), text], truncation=True, max_length=32)["input_ids"]
    assert found == expected


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("part", ["a fine film. ", " ", "x", "漢", "\n", "é", "🙂🙃", "\u200b"])
def test_little_of_ten_megabytes_is_tokenized(tokenizer, part):
    shortened = Shortener(meter := Metered(tokenizer), 32)
    assert len(shortened(part * (10_000_000 // len(part)) + " dull")) + meter.characters < 10_000


def test_a_text_that_would_have_to_be_read_whole_is_refused():
    with pytest.raises(RequestError, match="hardly any words"):
        Shortener(word_tokenizer(), 32)(("é" * 500 + " ") * 2000)
