"""Generation, against `generate` itself."""

import json
import shutil
import threading
import time
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from models.tiny import SIZES, byte_tokenizer, saved, served, texts_of, word_tokenizer

from envelopes import RequestError, Tensor
from envelopes.packed._huggingface.continuation import Continuation
from envelopes.packed._huggingface.text_generation import TextGenerator
from envelopes.testing import LocalModel

SAMPLED = {"temperature": 2, "seed": 1, "max_tokens": 40}
NGRAMS = "no_repeat_ngram_size"
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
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

    def predict(*texts, **parameters):
        return task.predict({"text": Tensor("text", list(texts)).numpy()}, parameters)

    handler = served(folder, "text-generation")

    def generated(*texts, **parameters):
        return texts_of(handler.infer({"text": list(texts)}, parameters)["generated_text"])

    return SimpleNamespace(
        folder=folder,
        model=model,
        tokenizer=tokenizer,
        task=task,
        handler=handler,
        directly=directly,
        predict=predict,
        generated=generated,
    )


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


def asked(gpt, dialect, **body):
    return gpt.handler.send(body, {"envelopes-dialect": dialect})


def completed(gpt, prompt, **more):
    """The text, the finish reason, and the tokens of the prompt and of the answer."""
    answer = asked(gpt, "openai-completions", prompt=prompt, **{**SAMPLED, **more}).json()
    (choice,), usage = answer["choices"], answer["usage"]
    return choice["text"], choice["finish_reason"], usage["prompt_tokens"], usage["completion_tokens"]


def test_stop_strings_finish_reasons_and_counts(gpt):
    text, *notes = completed(gpt, "dull")
    assert notes == ["length", 4, 40]
    stop = next(text[at : at + 2] for at in range(5, len(text)) if text[at : at + 2].isascii())
    *stopped, count = completed(gpt, "dull", stop=["never", stop])
    assert stopped == [text.partition(stop)[0], "stop", 4]
    assert count < 40
    assert completed(gpt, "x" * 77)[1:] == ("length", 77, 3)  # the context is full


def test_the_end_token_finishes_an_answer(gpt, tmp_path):
    first = gpt.model(**gpt.tokenizer("dull", return_tensors="pt")).logits[0, -1].argmax()
    shutil.copytree(gpt.folder, tmp_path, dirs_exist_ok=True)
    transformers.GenerationConfig(eos_token_id=[0, int(first)]).save_pretrained(tmp_path)
    ending = SimpleNamespace(handler=served(tmp_path, "text-generation"))
    assert [completed(ending, "dull", temperature=0, max_tokens=most)[1:] for most in (1, 9)] == [("stop", 4, 1)] * 2


@pytest.mark.parametrize(
    ("rule", "name"),
    [("min_length", "min_length"), ("min_length", "min_tokens"), ("min_new_tokens", "min_length"), (NGRAMS, NGRAMS)],
)
def test_a_rule_of_the_models_own_is_switched_off_by_0(gpt, tmp_path, rule, name):
    first = gpt.model(**gpt.tokenizer("dull", return_tensors="pt")).logits[0, -1].argmax()
    saved_rule, end = ({rule: 1}, 0) if rule == NGRAMS else ({rule: 20}, int(first))
    shutil.copytree(gpt.folder, tmp_path, dirs_exist_ok=True)
    transformers.GenerationConfig(eos_token_id=end, **saved_rule).save_pretrained(tmp_path)
    handler = served(tmp_path, "text-generation")
    with_rule, without = (handler.infer({"text": ["dull"]}, how)["generated_text"][0] for how in ({}, {name: 0}))
    assert with_rule != without == gpt.directly("dull", max_new_tokens=64, eos_token_id=end).encode()


def test_a_stream_is_the_whole_answers_in_pieces(gpt):
    body = asked(gpt, "openai-completions", prompt=["dull", "fine"], stream=True, **SAMPLED).body
    choices = [json.loads(line[5:])["choices"][0] for line in body.split(b"\n") if line.startswith(b"data: {")]
    joined = ["".join(one["text"] for one in choices if one["index"] == row) for row in range(2)]
    assert joined == [completed(gpt, prompt)[0] for prompt in ("dull", "fine")]
    assert len(choices) > 20


def test_a_closed_stream_stops_generating(gpt):
    steps, threads, pieces = [], threading.active_count(), gpt.predict("dull", temperature=2, seed=1)
    # Slow enough that the stream is closed long before its 64 tokens.
    with gpt.task.model.register_forward_hook(lambda *_: steps.append(time.sleep(0.02))):
        next(pieces)
        pieces.close()
    assert len(steps) < 40
    assert threading.active_count() == threads


def test_a_fault_in_mid_stream_is_raised(gpt):
    with gpt.task.model.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        list(gpt.predict("dull"))


def test_a_chat_goes_through_the_template(gpt, monkeypatch):
    answer = asked(gpt, "openai-chat", messages=[{"role": "user", "content": "{{ 1 }}"}], max_tokens=9).json()
    assert answer["choices"][0]["message"]["content"] == gpt.directly("<user>{{ 1 }}<assistant>", max_new_tokens=9)
    for message, cause in [
        ({"role": "system", "content": "Hi"}, "template: no system"),
        ({"role": "user", "content": "x" * 80}, "too many tokens"),
    ]:
        refusal = asked(gpt, "openai-chat", messages=[message], stream=True)
        assert (refusal.status, cause in refusal.json()["error"]["message"]) == (400, True)
    monkeypatch.setattr(gpt.task.tokenizer, "chat_template", None)
    with pytest.raises(RequestError, match="no chat template"):
        gpt.task.chat_prompt([{"role": "user", "content": "Hi"}])


def test_a_chat_gets_only_the_special_tokens_that_its_template_writes(tmp_path):
    config = transformers.GPT2Config(**SIZES, n_positions=32, bos_token_id=2, eos_token_id=3)
    saved(tmp_path, "GPT2LMHeadModel", config, word_tokenizer(chat_template="[CLS] {{ messages[0].content }}"))
    words = SimpleNamespace(handler=served(tmp_path, "text-generation"))
    answer = asked(words, "openai-chat", messages=[{"role": "user", "content": "a film"}]).json()
    assert (answer["usage"]["prompt_tokens"], completed(words, "a film")[2]) == (3, 4)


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
        ("a", {"temp": 1}, "'temp' is not supported"),
        ("a", {"max_output_tokens": 1}, "'max_output_tokens' is not supported"),
        ("a", {"exclude_input_in_output": False}, "'exclude_input_in_output' is not supported"),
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
