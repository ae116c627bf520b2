"""What sentence-transformers saves beside a model is followed, as that library itself shows, or else refused."""

import json
import random

import numpy as np
import pytest
import transformers
from models.tiny import BERT, TEXTS, WORDS, byte_tokenizer, edit, saved, served, served_by_recipe, word_tokenizer
from sentence_transformers import CrossEncoder, SentenceTransformer

pytest.importorskip("sentence_transformers.base", reason="needs Python 3.10")

FLAT = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{% endfor %}?!"
IN_PARTS = FLAT.replace("m.content", "m.content[0].text")
BYTES = {**BERT, "vocab_size": 257}
DOCUMENTS = ["Cats purr.", "", "Oslo is a city by the sea, " * 40]


def reranker(folder, tokenizer=None, **settings):
    config = transformers.BertConfig(**BYTES, num_labels=1)
    saved(folder / "reranker", "BertForSequenceClassification", config, tokenizer)
    CrossEncoder(str(folder / "reranker"), **settings).save(str(folder), create_model_card=False)


def embedder(folder, tokenizer=None, **settings):
    saved(folder / "bare", "BertModel", transformers.BertConfig(**BYTES), tokenizer)
    SentenceTransformer(str(folder / "bare"), **settings).save(str(folder), create_model_card=False)


def assert_scores(folder, query, documents, **parameters):
    library = CrossEncoder(str(folder))
    found = served(folder, "reranking").infer({"text": [query], "text_pair": documents}, parameters)["score"]
    np.testing.assert_allclose(found, [library.predict((query, one), **parameters) for one in documents], atol=1e-5)


def assert_embeddings(folder, texts, **parameters):
    library = SentenceTransformer(str(folder))
    found = served(folder, "sentence-embedding").infer({"text": texts}, parameters)["embedding"]
    np.testing.assert_allclose(found, [library.encode(text, **parameters) for text in texts], atol=2e-5)


@pytest.mark.parametrize("template", [FLAT, IN_PARTS, None])
def test_a_rerankers_chat_template_and_prompts(tmp_path, template):
    tokenizer = byte_tokenizer(model_max_length=32, chat_template=template)
    reranker(tmp_path, tokenizer, prompts={"web": "Web: ", "code": "C "}, default_prompt_name="web")
    assert_scores(tmp_path, "Oslo?", DOCUMENTS)
    assert_scores(tmp_path, "Oslo?", DOCUMENTS, prompt_name="code")
    assert_scores(tmp_path / "reranker", "Oslo?", DOCUMENTS)  # with none of the library's files


@pytest.mark.parametrize("template", [FLAT, IN_PARTS])
def test_an_embedders_chat_template(tmp_path, template):
    embedder(tmp_path, byte_tokenizer(model_max_length=32, chat_template=template))
    edit(tmp_path / "1_Pooling/config.json", include_prompt=False)
    assert_embeddings(tmp_path, DOCUMENTS, prompt="Ask")
    assert_embeddings(tmp_path / "bare", DOCUMENTS)
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 20}')  # saved before templates were used
    assert_embeddings(tmp_path, DOCUMENTS[::2])


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_args": {"truncation_side": "left", "model_max_length": 9}},
        {"processor_kwargs": {"do_lower_case": False}},
        {"config_args": {"layer_norm_eps": 0.5}},
        {"max_seq_length": 7},
    ],
)
def test_saved_arguments(tmp_path, settings):
    texts = ["A Fine film", "this example is a dull film . " * 9 + "fine"]
    embedder(tmp_path / "e")
    reranker(tmp_path / "r")
    for name in "er":
        edit(tmp_path / name / "sentence_bert_config.json", **settings)
    assert_embeddings(tmp_path / "e", texts)
    assert_scores(tmp_path / "r", "a film", texts)


def test_a_rerankers_activation(tmp_path):
    reranker(tmp_path)
    edit(tmp_path / "config_sentence_transformers.json", activation_fn="torch.nn.modules.activation.Tanh")
    assert_scores(tmp_path, "a film", TEXTS)


@pytest.mark.parametrize("side", ["left", "right"])
def test_pairs_of_long_texts_are_cut_as_the_library_cuts_them(tmp_path, side):
    reranker(tmp_path, word_tokenizer(truncation_side=side))
    handler, library, chance = served(tmp_path, "reranking"), CrossEncoder(str(tmp_path)), random.Random(0)

    def text(count):
        return (" " * chance.choice([1, 1, 9])).join(chance.choices(WORDS[5:], k=count))

    counts = [3, 20, 170, 400, 401, 2000]
    pairs = [(text(first), text(second)) for first in counts for second in counts]
    found = handler.infer({"text": [one for one, _ in pairs], "text_pair": [one for _, one in pairs]})["score"]
    np.testing.assert_allclose(found, [library.predict(pair) for pair in pairs], atol=1e-5)
    with pytest.raises(AssertionError, match=r"400.*both texts of a pair have over 500,000"):
        handler.infer({"text": ["a " * 300_000], "text_pair": ["a " * 300_000]})


def test_the_truncation_options_of_tei_and_cohere(tmp_path):
    reranker(tmp_path)
    handler, library = served(tmp_path, "reranking"), CrossEncoder(str(tmp_path))
    long = "this example is " * 500 + "a fine film"

    def tei(text, **options):
        return handler.send({"query": "a", "texts": [text], **options}, {"envelopes-dialect": "tei-rerank"})

    def cohere(**options):
        body = {"query": "a", "documents": [long], **options}
        return handler.send(body, {"envelopes-dialect": "cohere-rerank"}).json()["results"][0]["relevance_score"]

    def expected(text):
        return pytest.approx(library.predict(("a", text)), abs=1e-5)

    assert tei("dull", truncate=False, truncation_direction="Right").json()[0]["score"] == expected("dull")
    assert tei(long, truncate=True, truncation_direction="Left").json()[0]["score"] == expected(
        " ".join(long.split()[-28:])
    )
    assert tei(long).json()[0]["score"] == expected(long)
    assert "over 32 tokens" in tei(long, truncate=False).json()["error"]
    assert cohere(max_tokens_per_doc=4096, max_chunks_per_doc=10) == expected(long)
    assert cohere(max_tokens_per_doc=2) == expected("this example")


def test_a_model_with_no_length_reads_a_long_text_whole_or_not_at_all(tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.model_max_length = int(1e30)
    config = transformers.T5Config(vocab_size=16, d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=1)
    saved(tmp_path, "T5EncoderModel", config, tokenizer)
    assert_embeddings(tmp_path, ["a " * 600 + "film " * 100])
    with pytest.raises(AssertionError, match=r"400.*over 4096 tokens"):
        served(tmp_path, "sentence-embedding").infer({"text": ["a " * 5000]})


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("sentence_bert_config.json", {"query_length": 8}, "query_length"),
        ("sentence_bert_config.json", {"tokenizer_args": {"novel": True}}, "novel"),
        ("sentence_bert_config.json", {"model_args": {"is_causal": False}}, "is_causal"),
        ("config_sentence_transformers.json", {"query_prefix": "[Q]"}, "query_prefix"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("1_Pooling/config.json", {"novel": 0}, "novel"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map in config.json"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.T", None]}}, "auto_map in tokenizer_config"),
        ("modules.json", None, "custom_st.Transformer"),
    ],
)
def test_what_is_not_followed_is_refused_but_an_earlier_archive_still_loads(tmp_path, caplog, file, changes, named):
    embedder(tmp_path)
    expected = SentenceTransformer(str(tmp_path)).encode(TEXTS[:1])
    if changes:
        edit(tmp_path / file, **changes)
    else:
        first, *rest = json.loads((tmp_path / file).read_text())
        (tmp_path / file).write_text(json.dumps([{**first, "type": named}, *rest]))
    with pytest.raises(ValueError, match=f"{named}.*--handler"):
        served(tmp_path, "sentence-embedding")
    earlier = served_by_recipe(tmp_path, {"kind": "sentence-embedding", "format_version": 1})
    np.testing.assert_allclose(earlier.infer({"text": TEXTS[:1]})["embedding"], expected, atol=2e-5)
    assert named in caplog.text


def test_a_chat_template_that_drops_the_document_is_refused(tmp_path):
    tokenizer = word_tokenizer(chat_template="{{ messages[0].content }}")
    config = transformers.BertConfig(**BERT, num_labels=1)
    saved(tmp_path / "reranker", "BertForSequenceClassification", config, tokenizer)
    with pytest.raises(ValueError, match="leaves out the roles query and document"):
        served(tmp_path / "reranker", "reranking")
