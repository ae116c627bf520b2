"""Generation, against `generate` itself."""

import threading
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from models.tiny import SIZES, byte_tokenizer, saved, served, texts_of, word_tokenizer

from envelopes import RequestError, Tensor
from envelopes._dialects.notes import COMPLETION_TOKENS, FINISH_REASON, PROMPT_TOKENS
from envelopes.packed._huggingface.continuation import Continuation
from envelopes.packed._huggingface.text_generation import TextGenerator
from envelopes.testing import LocalModel

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "<{{ m.role }}>{{ m.content }}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    """Its saved preferences, for beams and sampling, must play no part."""
    folder = tmp_path_factory.mktemp("gpt")
    sizes = {**SIZES, "vocab_size": 257, "n_positions": 80, "initializer_range": 0.6}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model, tokenizer = saved(folder, "GPT2LMHeadModel", config, byte_tokenizer(chat_template=TEMPLATE))
    preferences = {"num_beams": 4, "num_return_sequences": 2, "do_sample": True, "top_k": 2, "temperature": 0.1}
    transformers.GenerationConfig(**preferences, eos_token_id=0).save_pretrained(folder)
    task = TextGenerator({})
    LocalModel(task, model_dir=folder)

    def directly(text, **arguments):
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        return tokenizer.decode(model.generate(ids, **arguments)[0, ids.shape[1] :], skip_special_tokens=True)

    def predict(*texts, stream=False, **parameters):
        return task.predict({"text": Tensor("text", list(texts)).numpy()}, parameters, stream)

    handler = served(folder, "text-generation")

    def generated(*texts, **parameters):
        return texts_of(handler.infer({"text": list(texts)}, parameters)["generated_text"])

    return SimpleNamespace(**locals())


def test_text_is_generated_greedily_with_no_inherited_beams(gpt):
    expected = [gpt.directly(text, max_new_tokens=20) for text in ("dull", "a fine")]
    assert expected[0] != gpt.directly("dull", max_new_tokens=20, num_beams=4)
    assert gpt.generated("dull", "a fine", max_new_tokens=20) == expected
    assert gpt.generated("dull", max_tokens=20, temperature=0, seed=3) == expected[:1]
    assert gpt.generated("dull") == [gpt.directly("dull", max_new_tokens=64)]


@pytest.mark.parametrize("how", [{"temperature": 1.5}, {"temperature": 3, "top_k": 5}, {"top_p": 0.8}])
def test_a_seed_gives_what_transformers_samples_with_it_whatever_else_is_asked(gpt, how):
    torch.manual_seed(7)
    expected = gpt.directly(
        "Once",
        do_sample=True,
        max_new_tokens=20,
        **{"top_k": 0, **how, "temperature": float(how.get("temperature", 1))},
    )
    state = torch.get_rng_state()
    assert gpt.generated("other", "Once", "Once", seed=7, max_tokens=20, **how)[1:] == [expected] * 2
    assert gpt.generated("Once", seed=8, max_tokens=20, **how) != [expected]
    assert torch.equal(state, torch.get_rng_state())


def test_with_no_seed_answers_vary(gpt):
    assert len({*gpt.generated(*["Once"] * 3, temperature=5, max_tokens=20)}) > 1


def test_penalties(gpt):
    expected = gpt.directly("dull", max_new_tokens=30, repetition_penalty=1.8)
    assert gpt.generated("dull", max_tokens=30, repetition_penalty=1.8) == [expected]
    ids = gpt.tokenizer("dull")["input_ids"]
    for _ in range(30):
        logits = gpt.model(torch.tensor([ids])).logits[0, -1].tolist()
        ids.append(max(range(257), key=lambda id: logits[id] - 0.3 * ids[4:].count(id) - 0.9 * (id in ids[4:])))
    found = gpt.generated("dull", max_tokens=30, frequency_penalty=0.3, presence_penalty=0.9)
    assert found == [gpt.tokenizer.decode(ids[4:])] != gpt.generated("dull", max_tokens=30) != [expected]


def test_stop_strings_finish_reasons_and_counts(gpt):
    how = {"temperature": 2, "seed": 1, "max_tokens": 40}
    whole = gpt.predict("dull", **how)
    assert [whole[note] for note in (PROMPT_TOKENS, COMPLETION_TOKENS, FINISH_REASON)] == [[4], [40], ["length"]]
    (text,) = whole["generated_text"]
    stop = next(text[at : at + 2] for at in range(5, len(text)) if text[at : at + 2].isascii())
    stopped = gpt.predict("dull", stop=["never", stop], **how)
    assert (stopped["generated_text"], stopped[FINISH_REASON]) == ([text.partition(stop)[0]], ["stop"])
    assert stopped[COMPLETION_TOKENS][0] < 40
    full = gpt.predict("x" * 77, **how)
    assert (full[COMPLETION_TOKENS], full[FINISH_REASON]) == ([3], ["length"])


def test_the_end_token_finishes_an_answer(gpt, monkeypatch):
    first = gpt.model(**gpt.tokenizer("dull", return_tensors="pt")).logits[0, -1].argmax()
    monkeypatch.setattr(gpt.task.model.generation_config, "eos_token_id", [0, int(first)])
    found = gpt.predict("dull", max_tokens=1)
    assert (found[COMPLETION_TOKENS], found[FINISH_REASON]) == ([1], ["stop"])


def test_a_stream_is_the_whole_answer_in_pieces(gpt):
    how = {"temperature": 2, "seed": 1, "max_tokens": 40}
    pieces, whole = list(gpt.predict("dull", "fine", stream=True, **how)), gpt.predict("dull", "fine", **how)
    joined = ["".join(row) for row in zip(*(piece["generated_text"] for piece in pieces))]
    assert {**pieces[-1], "generated_text": joined} == whole
    assert len(pieces) > 10


def test_a_closed_stream_stops_generating(gpt):
    steps, threads, pieces = [], threading.active_count(), gpt.predict("dull", stream=True, temperature=2, seed=1)
    has_piece = threading.Event()
    # Slow enough that the stream is closed long before its 64 tokens.
    with gpt.task.model.register_forward_hook(lambda *_: steps.append(has_piece.wait(0.02))):
        next(pieces)
        pieces.close()
    assert len(steps) < 40
    assert threading.active_count() == threads


def test_a_fault_in_mid_stream_is_raised(gpt):
    with gpt.task.model.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        list(gpt.predict("dull", stream=True))


def test_a_chat_goes_through_the_template(gpt, monkeypatch):
    assert gpt.task.chat_prompt([{"role": "user", "content": "{{ 1 }}"}]) == "<user>{{ 1 }}<assistant>"
    with pytest.raises(RequestError, match="do not fit the model's chat template: no tools"):
        gpt.task.chat_prompt([{"role": "tool", "content": "Hi"}])
    monkeypatch.setattr(gpt.task.tokenizer, "chat_template", None)
    with pytest.raises(RequestError, match="no chat template"):
        gpt.task.chat_prompt([{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize(
    ("text", "parameters", "cause"),
    [
        ("x" * 80, {}, "too many tokens"),
        ("", {}, "no tokens"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens must be"),
        ("a", {"max_tokens": True}, "max_tokens must be"),
        ("a", {"max_tokens": 2, "max_new_tokens": 3}, "differ"),
        ("a", {"temperature": -1}, "temperature must be"),
        ("a", {"top_p": "0.5"}, "top_p must be"),
        ("a", {"seed": 0.5}, "seed must be"),
        ("a", {"stop": ""}, "stop must be"),
        ("a", {"num_beams": 4}, "'num_beams' is not supported"),
        ("a", {"temprature": 1}, "'temprature' is not supported"),
    ],
)
def test_bad_input_is_refused(gpt, text, parameters, cause):
    with pytest.raises(AssertionError, match=f"400.*{cause}"):
        gpt.generated(text, **parameters)


def test_an_encoder_decoder(tmp_path):
    sizes = {"vocab_size": 13, "d_model": 8, "d_ff": 8, "num_layers": 1, "initializer_factor": 3.0}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=3)
    model, tokenizer = saved(tmp_path, "T5ForConditionalGeneration", config)
    ids = model.generate(tokenizer("a fine film", return_tensors="pt")["input_ids"], max_new_tokens=9)
    found = served(tmp_path, "text-to-text").infer({"text": ["dull", "a fine film"]}, {"max_tokens": 9})
    assert found["generated_text"][1].decode() == tokenizer.decode(ids[0], skip_special_tokens=True) != ""


def byte_fallback_tokenizer():
    """As Llama's: a space is part of its word, and a rare character is spelled in bytes."""
    tokens = ["▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(tokens, range(259))), [], byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def streamed(tokenizer, ids, stops=()):
    continuation, pieces = Continuation(tokenizer, stops), []
    for id in ids:
        continuation.add(id)
        pieces.append(continuation.take_piece(is_last=False))
        if continuation.met_stop:
            break
    continuation.finish()
    return [*pieces, continuation.take_piece(is_last=True)], continuation.text


TIDYING = word_tokenizer(clean_up_tokenization_spaces=True)
TOKENIZERS = st.sampled_from([byte_tokenizer(), byte_fallback_tokenizer(), TIDYING])
LETTERS = "ab .'é🙂漢"


@settings(max_examples=300)
@given(TOKENIZERS, st.text(LETTERS, max_size=20), st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=2))
def test_pieces_never_split_a_character_or_show_a_stop_string(tokenizer, text, stops):
    ids = tokenizer(text)["input_ids"]
    pieces, whole = streamed(tokenizer, ids, stops)
    decoded = tokenizer.decode(ids, skip_special_tokens=True)
    assert "".join(pieces) == whole
    assert not any(stop in whole for stop in stops)
    if tokenizer is not TIDYING or not stops:
        assert whole == decoded or (decoded.startswith(whole) and decoded[len(whole) :].startswith(tuple(stops)))


@settings(max_examples=300)
@given(TOKENIZERS, st.data())
def test_any_tokens_stream_as_their_whole_text(tokenizer, data):
    pieces, whole = streamed(tokenizer, data.draw(st.lists(st.integers(0, len(tokenizer) - 1), max_size=12)))
    assert "".join(pieces) == whole
