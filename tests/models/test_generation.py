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
from models.tiny import SIZES, byte_tokenizer, saved, served, served_by_recipe, texts_of, word_tokenizer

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
    folder = tmp_path_factory.mktemp("gpt")
    sizes = {**SIZES, "vocab_size": 257, "n_positions": 80, "initializer_range": 0.6}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model, tokenizer = saved(folder, "GPT2LMHeadModel", config, byte_tokenizer(chat_template=TEMPLATE))
    task = TextGenerator({"format_version": 2})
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


def test_text_is_generated_greedily(gpt):
    expected = [gpt.directly(text, max_new_tokens=20) for text in ("dull", "a fine")]
    assert gpt.generated("dull", "a fine", max_new_tokens=20) == expected
    assert gpt.generated("dull", max_tokens=20, temperature=0, seed=3) == expected[:1]
    assert gpt.generated("dull") == gpt.generated("dull", max_tokens=10**6) == [gpt.directly("dull", max_length=80)]


@pytest.mark.parametrize(
    "how", [{"temperature": 1.5}, {"temperature": 3.0, "top_k": 0}, {"top_p": 0.8}, {"min_p": 0.01}]
)
def test_a_seed_gives_what_transformers_samples_with_it_whatever_else_is_asked(gpt, how):
    torch.manual_seed(7)
    expected = gpt.directly("Once", do_sample=True, max_new_tokens=20, **how)
    state = torch.get_rng_state()
    assert gpt.generated("other", "Once", "Once", seed=7, max_tokens=20, **how)[1:] == [expected] * 2
    assert gpt.generated("Once", seed=8, max_tokens=20, **how) != [expected]
    assert torch.equal(state, torch.get_rng_state())


def test_with_no_seed_answers_vary(gpt):
    """Even between workers that were forked with one state."""
    first, second = (torch.manual_seed(0) and gpt.generated("Once", temperature=5, max_tokens=20) for _ in range(2))
    assert first != second


def with_settings(gpt, folder, **settings):
    shutil.copytree(gpt.folder, folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 0, **settings}))
    return folder


@pytest.mark.parametrize(
    ("settings", "asked"),
    [
        ({"max_new_tokens": 9}, {}),
        ({"max_length": 9}, {}),
        ({"max_length": 9}, {"max_new_tokens": 12}),
        ({"do_sample": True, "temperature": 2.0}, {}),
        ({"do_sample": True, "temperature": 3.0, "top_k": 4, "typical_p": 0.7}, {"temperature": 9.0}),
        ({"do_sample": True, "temperature": 3.0, "min_p": 0.3}, {"min_p": 0.0}),
        ({"do_sample": True, "temperature": 3.0}, {"do_sample": False}),
        ({"num_beams": 3, "length_penalty": 2.0, "no_repeat_ngram_size": 2}, {}),
        ({"num_beams": 3, "do_sample": True, "temperature": 3.0}, {}),
        ({"num_beams": 3}, {"num_beams": 1}),
        ({"repetition_penalty": 3.0}, {"repetition_penalty": 1.0}),
        ({"return_dict_in_generate": True, "output_scores": True, "prompt_lookup_num_tokens": 3}, {}),
    ],
    ids=str,
)
def test_saved_settings_are_the_defaults(gpt, tmp_path, settings, asked):
    with_settings(gpt, tmp_path, **({} if "max_length" in settings else {"max_new_tokens": 16}) | settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.manual_seed(7)
    ids = model.generate(**gpt.tokenizer("dull", return_tensors="pt"), **asked, return_dict_in_generate=False)
    found = served(tmp_path, "text-generation").infer({"text": ["dull"]}, {"seed": 7, **asked})
    assert texts_of(found["generated_text"]) == [gpt.tokenizer.decode(ids[0, 4:], skip_special_tokens=True)]


@pytest.mark.parametrize(
    "setting",
    [{"penalty_alpha": 0.6, "top_k": 4}, {"dola_layers": "high"}, {"token_healing": True}, {"new": 1}],
    ids=str,
)
def test_a_setting_that_is_not_followed_is_refused_but_the_last_releases_archive_loads(gpt, tmp_path, setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} in generation_config.json.*--handler"):
        served(with_settings(gpt, tmp_path, **setting), "text-generation")
    released = served_by_recipe(tmp_path, {"format_version": 1, "kind": "text-generation"})
    found = released.infer({"text": ["dull"]}, {"max_tokens": 5})["generated_text"]
    assert texts_of(found) == gpt.generated("dull", max_tokens=5)


@pytest.mark.parametrize(
    "parameters",
    [
        {"max_tokens": 5, "bad_words": "", "stop_words": "", "beam_width": 1, "random_seed": 0},
        {"sampling_parameters": '{"max_tokens": 5, "temperature": 0, "top_k": -1}', "exclude_input_in_output": True},
        {"max_new_tokens": 5, "do_sample": False, "stop": [], "return_full_text": False, "watermark": False}
        | {"details": False, "decoder_input_details": False, "best_of": None, "typical_p": 0.95},
    ],
    ids=["TensorRT-LLM", "vLLM", "TGI"],
)
def test_what_other_servers_clients_send(gpt, parameters):
    reply = asked(gpt, "generate", text_input="dull", parameters=parameters)
    assert reply.json().get("text_output") == gpt.directly("dull", max_new_tokens=5), reply.body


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
    with_settings(gpt, tmp_path, eos_token_id=[0, int(first)])
    ending = SimpleNamespace(handler=served(tmp_path, "text-generation"))
    assert [completed(ending, "dull", temperature=0, max_tokens=most)[1:] for most in (1, 9)] == [("stop", 4, 1)] * 2


@pytest.mark.parametrize(
    ("rule", "name"),
    [("min_length", "min_length"), ("min_length", "min_tokens"), ("min_new_tokens", "min_length"), (NGRAMS, NGRAMS)],
)
def test_a_rule_of_the_models_own_is_switched_off_by_0(gpt, tmp_path, rule, name):
    first = gpt.model(**gpt.tokenizer("dull", return_tensors="pt")).logits[0, -1].argmax()
    saved_rule, end = ({rule: 1}, 0) if rule == NGRAMS else ({rule: 20}, int(first))
    with_settings(gpt, tmp_path, eos_token_id=end, max_new_tokens=24, **saved_rule)
    handler = served(tmp_path, "text-generation")
    with_rule, without = (handler.infer({"text": ["dull"]}, how)["generated_text"][0] for how in ({}, {name: 0}))
    assert with_rule != without == gpt.directly("dull", max_new_tokens=24, eos_token_id=end).encode()


def test_a_stream_is_the_whole_answers_in_pieces(gpt):
    body = asked(gpt, "openai-completions", prompt=["dull", "fine"], stream=True, **SAMPLED).body
    choices = [json.loads(line[5:])["choices"][0] for line in body.split(b"\n") if line.startswith(b"data: {")]
    joined = ["".join(one["text"] for one in choices if one["index"] == row) for row in range(2)]
    assert joined == [completed(gpt, prompt)[0] for prompt in ("dull", "fine")]
    assert len(choices) > 20


@pytest.mark.parametrize("beams", [1, 2])
def test_a_closed_stream_stops_generating(gpt, beams):
    steps, threads, pieces = [], threading.active_count(), gpt.predict("dull", min_tokens=70, num_beams=beams)
    # Slow enough that the stream is closed long before its 70 tokens.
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
        ("a", {"max_new_tokens": 0}, "max_tokens must be"),
        ("a", {"max_tokens": True}, "max_tokens must be"),
        ("a", {"max_tokens": 2, "max_new_tokens": 3}, "differ"),
        ("a", {"temperature": -1}, "temperature must be"),
        ("a", {"top_p": "0.5"}, "top_p must be"),
        ("a", {"seed": 0.5}, "seed must be"),
        ("a", {"stop": 1}, "stop must be"),
        ("a", {"num_beams": 400}, "num_beams must be"),
        ("a", {"sampling_parameters": "hot"}, "must be a JSON object"),
        ("a", {"sampling_parameters": '{"n": 2}'}, "'n' is not supported"),
        ("a", {"bad_words": "x"}, "'bad_words' is not supported"),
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


STORY = ["<unk>", "▁a", "▁once", "▁upon", "▁time", "<|end|>", "▁user", "▁abcdef", "</s>"]


def reciter(folder, **settings):
    """Follows each token of STORY with the next. Its tokenizer marks the starts of words, as SentencePiece does."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(STORY, range(9))), "<unk>"))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", model_max_length=64)
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    tokenizer.chat_template = "{{ messages[0].content }}"
    sizes = {"vocab_size": 9, "hidden_size": 16, "n_layer": 1, "n_head": 2, "tie_word_embeddings": False}
    model, _ = saved(folder, "BloomForCausalLM", transformers.BloomConfig(**sizes, eos_token_id=8), tokenizer)
    model.transformer.word_embeddings.weight.copy_(torch.eye(9, 16))
    model.lm_head.weight.copy_(10 * torch.eye(9, 16).roll(1, 0))
    model.generation_config.update(**settings)
    model.save_pretrained(folder)
    return SimpleNamespace(handler=served(folder, "text-generation"))


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    return reciter(tmp_path_factory.mktemp("story"))


def test_a_completion_keeps_its_first_space_and_a_chats_answer_has_none(story):
    assert completed(story, "once", temperature=0) == (" upon time user abcdef", "stop", 1, 6)
    answer = asked(story, "openai-chat", messages=[{"role": "user", "content": "once"}]).json()
    assert answer["choices"][0]["message"]["content"] == "upon time user abcdef"


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(
    ("stop", "text"),
    [("<|end|>", " upon time"), ("end|", " upon time"), ("me<|end|>", " upon ti"), ("<|end|> user", " upon time")],
)
def test_a_stop_string_may_hold_a_special_token(story, stop, text, beams):
    assert completed(story, "once", temperature=0, stop=stop, num_beams=beams)[:2] == (text, "stop")


@pytest.mark.parametrize("beams", [1, 2])
def test_a_saved_stop_string_stays_in_the_text_as_in_transformers(tmp_path, beams):
    stopping = reciter(tmp_path, stop_strings=["time"], num_beams=beams)
    assert completed(stopping, "once", temperature=0, stop="never") == (" upon time", "stop", 1, 2)


def test_a_model_without_positions_takes_more_than_its_tokenizer_says(story):
    assert completed(story, " ".join(["once"] * 600), temperature=0, max_tokens=1) == (" upon", "length", 600, 1)
    assert "1 to 8,191" in asked(story, "openai-completions", prompt="once " * 9000).json()["error"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation"), ("google/flan-t5-small", "text-to-text")],
)
def test_a_real_model(tmp_path, name, kind):
    loader = transformers.AutoModelForCausalLM if kind == "text-generation" else transformers.AutoModelForSeq2SeqLM
    model, tokenizer = (
        loader.from_pretrained(name, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    handler = served(tmp_path, kind)
    for text in ("Translate to German: The house is old.", "漢字と絵文字 🙂🙂"):
        for how in ({}, {"do_sample": True, "temperature": 0.9, "top_p": 0.9}, {"num_beams": 2}):
            torch.manual_seed(5)
            prompt = tokenizer(text, return_tensors="pt")
            ids = model.generate(**prompt, max_new_tokens=12, **how)[0]
            new_ids = ids if model.config.is_encoder_decoder else ids[prompt["input_ids"].shape[1] :]
            found = handler.infer({"text": [text]}, {"max_tokens": 12, "seed": 5, **how})["generated_text"]
            assert texts_of(found) == [tokenizer.decode(new_ids, skip_special_tokens=True)]


def byte_fallback_tokenizer():
    """As Llama's: a space is part of its word, and a rare character is spelled in bytes."""
    tokens = ["▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(tokens, range(259))), [], byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def streamed(tokenizer, ids, stops=(), follows_text=False):
    continuation, pieces = Continuation(tokenizer, stops, follows_text), []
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


@settings(max_examples=150)
@given(TOKENIZERS, st.text(LETTERS, max_size=20), st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=2))
def test_pieces_never_split_a_character_or_show_a_stop_string(tokenizer, text, stops):
    ids = tokenizer(text)["input_ids"]
    pieces, whole = streamed(tokenizer, ids, stops)
    decoded = tokenizer.decode(ids, skip_special_tokens=True)
    assert "".join(pieces) == whole
    assert not any(stop in whole for stop in stops)
    if tokenizer is not TIDYING or not stops:
        assert whole == decoded or (decoded.startswith(whole) and decoded[len(whole) :].startswith(tuple(stops)))


@settings(max_examples=150)
@given(TOKENIZERS, st.data())
def test_any_tokens_stream_as_their_whole_text(tokenizer, data):
    ids = data.draw(st.lists(st.integers(0, len(tokenizer) - 1), max_size=12))
    stops = data.draw(st.lists(st.sampled_from(["<end>", "a [SEP]", "[MASK] a", "P] ."]), max_size=2))
    pieces, whole = streamed(tokenizer, ids, stops, data.draw(st.booleans()))
    assert "".join(pieces) == whole
